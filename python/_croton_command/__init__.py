"""The entry point of the `croton` command. It is outside the package so as not to import NumPy."""

import importlib.util
import runpy


def main() -> None:
    package = importlib.util.find_spec("croton")
    if package is None or not package.submodule_search_locations:
        raise SystemExit("error: the croton package is missing; install it again")
    runpy.run_path(package.submodule_search_locations[0], run_name="__main__")
