"""The machine that a benchmark runs on."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .harness import BenchError, kernels_binary, run_together

CORES = 2
ALLOWED_CORES = sorted(os.sched_getaffinity(0)) if platform.system() == "Linux" else []


@dataclass(frozen=True)
class Ceilings:
    """What some cores can do together, in a second."""

    flops: float
    """In float32."""
    bytes_read: float


@contextmanager
def pinned(count: int) -> Iterator[list[int]]:
    """Holds this process and its children to that many cores, since JAX takes all that it sees."""
    if platform.system() != "Linux":
        raise BenchError(
            "the benchmarks need Linux, to pin cores and to read each process's memory"
        )
    if len(ALLOWED_CORES) < count:
        raise BenchError(f"the benchmarks need {count} cores, but may use {len(ALLOWED_CORES)}")
    before, chosen = os.sched_getaffinity(0), sorted(ALLOWED_CORES, key=_place_in_core)[:count]
    os.sched_setaffinity(0, chosen)
    try:
        yield chosen
    finally:
        os.sched_setaffinity(0, before)


@cache
def ceilings(cores: int) -> Ceilings:
    with pinned(cores):
        found = Ceilings(**run_together([[kernels_binary(), cores, "ceilings"]]).report)
    rates = f"{found.flops / 1e9:.0f} GFLOP/s and {found.bytes_read / 1e9:.0f} GB/s"
    print(f"\nThe ceilings on {cores} of the CPUs are {rates}")
    return found


def _place_in_core(cpu: int) -> int:
    """0 for a core's first hardware thread, so that those are taken before any second one."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    first = re.split("[,-]", siblings.read_text())[0] if siblings.exists() else cpu
    return int(int(first) != cpu)


def describe(cores: list[int]) -> str:
    details = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", details, re.MULTILINE)
    vectors = [name for name in ("avx2", "avx512f") if name in details.split()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{model[1] if model else platform.machine()} ({', '.join(vectors) or 'no AVX2'}), "
        f"CPUs {cores} of {os.cpu_count()}, {memory:.0f} GiB, Linux {platform.release()}, "
        f"load {os.getloadavg()[0]:.1f} at the start"
    )
