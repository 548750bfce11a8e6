"""The `croton` command.

Workers start as `python -S FOLDER worker …`. That runs this file without the package, and so
without NumPy, which would cost each of them a tenth of a second.
"""

import importlib
import os
import signal
import sys

native = importlib.import_module(f"{__package__}._croton" if __package__ else "_croton")
native.host(sys.executable, ["-S", os.path.dirname(os.path.abspath(__file__))])  # noqa: PTH100, PTH120
# The command handles Ctrl-C itself, where it has something to commit first.
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.exit(native.command(["croton", *sys.argv[1:]]))
