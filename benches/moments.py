"""Statistics over files: smallNORB-sized pixels beside Dask and NumPy, and CSV beside pandas."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import BinaryIO

import numpy as np
from safetensors.numpy import load_file

from .harness import (
    ROOT,
    BenchError,
    Settings,
    peer,
    print_table,
    run_together,
    take_turns,
)

JOB = ROOT / "benches/moments.toml"
ROWS, ROW_SHAPE = 24300, (2, 96, 96)
CSV_BYTES = 2_000_000_000
CSV_COLUMNS = 10


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: list[int]
    answer: list[float]
    """Numbers that all systems must agree on."""

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s"


@contextmanager
def pixels(copies: int) -> Iterator[Path]:
    """A folder with x.npy, which is in the page cache since it was just written."""
    with tempfile.TemporaryDirectory() as scratch:
        block = np.random.default_rng(0).integers(0, 256, (ROWS, *ROW_SHAPE), np.uint8)
        header = {"descr": "|u1", "fortran_order": False, "shape": (ROWS * copies, *ROW_SHAPE)}
        with (Path(scratch) / "x.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(copies):
                block.tofile(file)
            _settle(file)
        yield Path(scratch)


def _settle(file: BinaryIO) -> None:
    """Or the disk would still be busy with it during the first runs."""
    file.flush()
    os.fsync(file.fileno())


def croton(settings: Settings, folder: Path) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "out"
        places = ["--data-dir", folder, "--out", out]
        done = run_together([[settings.croton, "run", JOB, *places, "--workers=2", "--json"]])
        found = load_file(out / "accumulators.safetensors")
    return Run(
        done.seconds, done.peak_bytes, [found[f"all.{name}"].sum() for name in ("mean", "var")]
    )


def of_peer(module: str, *arguments: object) -> Run:
    finished = run_together([peer(module, *arguments)])
    return Run(**finished.report, peak_bytes=finished.peak_bytes)


def run(settings: Settings) -> None:
    with pixels(copies=1) as folder:
        contenders = {
            "Croton, 2 workers, the whole command": partial(croton, settings, folder),
            "Dask, on a warm cluster": partial(of_peer, "moments_dask", folder / "x.npy"),
            "NumPy, tuned, on one core": partial(of_peer, "moments_numpy", folder / "x.npy"),
        }
        _compare(f"moments: uint8 {[ROWS, *ROW_SHAPE]}", contenders, settings)


def scaling(settings: Settings) -> None:
    with pixels(copies=1) as small, pixels(copies=10) as large:
        contenders = {
            "Croton, 448 MB": partial(croton, settings, small),
            "Croton, 4.48 GB": partial(croton, settings, large),
        }
        _compare("scaling: moments, on ten times the data", contenders, settings)


def _write_csv(path: Path, block: bytes, copies: int) -> Path:
    with path.open("wb") as file:
        file.write(",".join(f"c{at}" for at in range(CSV_COLUMNS)).encode() + b"\n")
        for _ in range(copies):
            file.write(block)
        _settle(file)
    return path


def stats(settings: Settings, path: Path, cache: Path, is_cached: bool) -> Run:
    if not is_cached:
        shutil.rmtree(cache, ignore_errors=True)
    command = [settings.croton, "stats", path, "--workers=2", "--json"]
    done = run_together([command], {"CROTON_CACHE_DIR": str(cache)})
    return Run(done.seconds, done.peak_bytes, [*done.report["mean"], *done.report["std"]])


def csv(settings: Settings) -> None:
    numbers = np.random.default_rng(0).normal(100, 30, (100_000, CSV_COLUMNS))
    block = "".join(",".join(f"{x:.5f}" for x in row) + "\n" for row in numbers).encode()
    copies = round(CSV_BYTES / 10 / len(block))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small = _write_csv(folder / "small.csv", block, copies)
        large = _write_csv(folder / "large.csv", block, 10 * copies)
        decoded = partial(stats, settings, large, folder / "large-cache")
        contenders: dict[str, Callable[[], Run]] = {
            "Croton, 2 GB, first time": partial(decoded, is_cached=False),
            "Croton, 2 GB, from its cache": partial(decoded, is_cached=True),
            "Croton, 200 MB, first time": partial(stats, settings, small, folder / "cache", False),
            "pandas, 2 GB, in chunks": partial(of_peer, "csv_pandas", large, "c"),
            "pandas with Arrow, 2 GB, in memory": partial(of_peer, "csv_pandas", large, "pyarrow"),
        }
        _compare(f"csv: `croton stats` over {CSV_COLUMNS} columns of floats", contenders, settings)


def _compare(title: str, contenders: Mapping[str, Callable[[], Run]], settings: Settings) -> None:
    runs = take_turns(contenders, settings.rounds)
    first = next(iter(runs.values()))
    print(f"\n{title}, median of {settings.rounds} rounds\n")
    rows = []
    for name, repeats in runs.items():
        if not all(np.allclose(one.answer, first[0].answer, rtol=1e-9, atol=0) for one in repeats):
            raise BenchError(f"{name} gave {repeats[0].answer}, and Croton {first[0].answer}")
        times = [one.seconds for one in repeats]
        ratio = median(times) / median(one.seconds for one in first)
        peaks = ", ".join(f"{peak / 1e6:.0f}" for peak in max(one.peak_bytes for one in repeats))
        spread = f"{min(times):.3f} to {max(times):.3f}"
        rows.append([name, f"{median(times):.3f}", spread, f"{ratio:.2f}", peaks])
    print_table(["system", "seconds", "range", "over the first", "peak MB of each process"], rows)
