"""The machine that a benchmark runs on."""

import os
import platform
import re
from pathlib import Path

from .harness import BenchError


def pin_to_cores(count: int) -> list[int]:
    """Holds this process and its children to that many cores, since JAX takes all that it sees."""
    if platform.system() != "Linux":
        raise BenchError(
            "the benchmarks need Linux, to pin cores and to read each process's memory"
        )
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < count:
        raise BenchError(f"the benchmarks need {count} cores, but only {len(allowed)} may be used")
    chosen = sorted(allowed, key=_place_in_core)[:count]
    os.sched_setaffinity(0, chosen)
    return chosen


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
