"""Single kernels, on data that is already in memory, beside NumPy, PyTorch and JAX."""

import json
import subprocess
import tempfile
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

from . import hardware
from .harness import Settings, kernels_binary, peer, print_table, run_together, take_turns

# The dtype; whether each factor is plain or transposed; and m, k and n.
PRODUCTS = [
    "float32 nn 2048 2048 2048",
    "float32 nn 256 784 1024",
    "float32 nt 256 784 1024",
    "float32 tn 1024 256 784",
    "float32 tt 500 500 500",
    "float32 nn 127 255 509",
    "float32 nt 1001 333 77",
    "float32 nn 64 64 64",
    "float32 nn 1 2048 2048",
    "float32 nt 1 2048 2048",
    "float32 nn 2048 2048 1",
    "float32 tn 2048 2048 1",
    "float32 nn 8 2048 2048",
    "float32 nt 8 2048 2048",
    "float32 nn 4096 512 10",
    "float32 nn 2048 8 2048",
    "float32 nn 100000 32 32",
    "float32 tn 32 100000 32",
    "float64 nn 1000 1000 1000",
    "float64 nt 257 513 129",
    "float64 tn 512 256 1024",
    "float64 nn 1 2048 2048",
    "float64 nn 2048 2048 1",
]
# The dtype; images, channels and their side; filters and their side; stride, padding and groups.
CONVOLUTIONS = [
    "float32 128 1 28 32 5 1 0 1",
    "float32 128 32 12 64 5 1 0 1",
    "float32 16 3 112 32 7 2 3 1",
    "float32 16 64 56 64 3 1 1 1",
    "float32 16 256 14 256 3 1 1 1",
    "float32 16 256 28 64 1 1 0 1",
    "float32 9 19 33 27 3 2 1 1",
    "float32 16 32 64 3 3 1 1 1",
    "float32 16 128 28 128 3 1 1 32",
    "float32 16 96 56 96 3 1 1 96",
    "float64 16 32 28 32 3 1 1 1",
]
FORMS = "features", "images", "weights"
# With a precision in place of the dtype.
ROUNDED = [
    "product {} nn 1024 1024 1024",
    "product {} nt 256 784 1024",
    "product {} tn 768 2048 768",
    *(f"{form} {{}} 8 128 28 128 3 1 1 1" for form in FORMS),
]


def _measure(settings: Settings, cases: Sequence[str]) -> dict[str, dict[str, float]]:
    """The median seconds of each system in each case, with the case's `flops` and `bytes`."""
    with tempfile.TemporaryDirectory() as scratch:
        options = [kernels_binary(), hardware.CORES, settings.rounds, Path(scratch)]
        threads = {
            f"{name}_NUM_THREADS": str(hardware.CORES) for name in ("OMP", "MKL", "OPENBLAS")
        }
        command = peer("kernels", *options, json.dumps(cases))
        report = run_together([command], threads | {"JAX_PLATFORMS": "cpu"}).report
    return {
        case: {name: median(all) for name, all in contenders.items()}
        for case, contenders in report.items()
    }


def _floor(case: str, measured: dict[str, float]) -> float:
    """Takes the work out of `measured`, and gives its seconds at the machine's ceilings."""
    ceilings, flops, read = (
        hardware.ceilings(hardware.CORES),
        measured.pop("flops"),
        measured.pop("bytes"),
    )
    return max(flops * (2 if "float64" in case else 1) / ceilings.flops, read / ceilings.bytes_read)


def _sweep(title: str, settings: Settings, cases: Sequence[str]) -> None:
    rows = []
    for case, times in _measure(settings, cases).items():
        floor, ours = _floor(case, times), times.pop("Croton")
        name = min(times, key=times.__getitem__)
        cells = [
            f"{1000 * ours:.3f}",
            name,
            f"{1000 * times[name]:.3f}",
            f"{times[name] / ours:.2f}",
        ]
        rows.append([case, *cells, f"{floor / ours:.0%}"])
    print(f"\n{title}: no zeros in the data, median of {settings.rounds} rounds\n")
    header = ["case", "Croton, ms", "fastest peer", "its ms", "Croton's speed-up"]
    print_table([*header, "floor over Croton's time"], rows)


def products(settings: Settings) -> None:
    _sweep("products", settings, [f"product {case}" for case in PRODUCTS])


def convolutions(settings: Settings) -> None:
    _sweep("convolutions", settings, [f"{form} {case}" for case in CONVOLUTIONS for form in FORMS])


def _input_lengths(case: str) -> tuple[int, int]:
    kind, _, *rest = case.split()
    if kind == "product":
        m, k, n = map(int, rest[1:])
        return m * k, k * n
    count, channels, side, filters, size, stride, padding, groups = map(int, rest)
    images, weights = count * channels * side**2, filters * channels // groups * size**2
    features = count * filters * ((side + 2 * padding - size) // stride + 1) ** 2
    second = features if kind == "weights" else weights
    return features if kind == "images" else images, second


def precisions(settings: Settings) -> None:
    def seconds(case: str, folder: str) -> float:
        command = [str(kernels_binary()), str(hardware.CORES), *case.split(), folder]
        return float(subprocess.check_output(command))

    rows, random = [], Random(0)
    for case in ROUNDED:
        with tempfile.TemporaryDirectory() as folder:
            for index, length in enumerate(_input_lengths(case)):
                values = array("f", (random.gauss(0, 1) for _ in range(length)))
                Path(folder, str(index)).write_bytes(values)
            names = "float32", "bfloat16", "tf32"
            turns = {name: partial(seconds, case.format(name), folder) for name in names}
            full, *rounded = map(median, take_turns(turns, settings.rounds).values())
        ratios = [f"{own / full:.1f}" for own in rounded]
        rows.append([case.replace(" {}", ""), f"{1000 * full:.2f}", *ratios])
    print(f"\nprecisions: median of {settings.rounds} rounds\n")
    print_table(["case", "float32, ms", "bfloat16, times as long", "TF32, times as long"], rows)


def fused(settings: Settings) -> None:
    [(case, times)] = _measure(settings, ["fused float32 4096 4096"]).items()
    floor = _floor(case, times)
    print(f"\n{case}: median of {settings.rounds} rounds\n")
    rows = [
        [name, f"{1000 * taken:.2f}", f"{taken / times['Croton']:.2f}", f"{floor / taken:.0%}"]
        for name, taken in times.items()
    ]
    print_table(["system", "ms", "Croton's speed-up", "floor over time"], rows)
