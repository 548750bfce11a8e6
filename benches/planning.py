"""How the time to build, plan and compile a graph grows with its size."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from .harness import Settings, print_table, run_croton, run_together
from .stages import write_job


def run(settings: Settings) -> None:
    print("\n## planning: a stack of tiny layers with Adam, for one step\n")
    table = []
    for layers in 30, 300, 3000:
        with tempfile.TemporaryDirectory() as scratch:
            job = write_job(Path(scratch), layers=layers, width=4, batch=16, rows=16)
            here, rounds = replace(settings, data_dir=Path(scratch)), range(settings.rounds)
            checks = [run_together([[settings.croton, "check", job, "--json"]]) for _ in rounds]
            runs = [run_croton(here, job) for _ in rounds]
        nodes = checks[0].report["phases"]["train"]["nodes"]
        row = [str(nodes)]
        for repeats in checks, runs:
            seconds = median(finished.seconds for finished in repeats)
            row += [f"{seconds:.2f}", f"{seconds / nodes * 1e6:.0f}"]
        table.append(row)
    print_table(["nodes", "`check`, s", "us a node", "`run`, s", "us a node"], table)
