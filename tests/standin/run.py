"""`python -m tests.standin.run MODULE [ARGUMENT ...]` runs a module on the stand-in, with the processes it spawns."""

import runpy
import sys

from tests import standin

standin.install()  # A spawned process imports this module first.

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
