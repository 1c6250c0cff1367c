"""The warm Python behaves like a new one. If it hid a failure, every test that starts a process would too."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import warm

pytestmark = [pytest.mark.slow, pytest.mark.skipif(warm.python() == sys.executable, reason="needs Linux and the CPU")]

PROGRAM = """
import atexit, os, sys, tempfile
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["GIVEN"], tempfile.gettempdir(), input())
print(os.path.abspath(sys.path[0]), sys.path[1], file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("start", [["program.py"], ["-u", "-m", "program"], ["-c", PROGRAM]], ids=["file", "-m", "-c"])
def test_a_program_sees_what_it_would_in_a_new_interpreter(start, tmp_path):
    Path("program.py").write_text(PROGRAM)
    environment = os.environ | {"GIVEN": "value", "TMPDIR": str(tmp_path), "PYTHONPATH": str(tmp_path / "more")}
    new, forked = (
        subprocess.run([python, *start, "a b", "-u"], input="line", env=environment, capture_output=True, text=True)
        for python in (sys.executable, warm.python())
    )
    assert (forked.returncode, forked.stdout, forked.stderr) == (3, new.stdout, new.stderr)


@pytest.mark.parametrize(("code", "status"), [("1 / 0", 1), ("import os; os.kill(os.getpid(), 9)", -9), ("pass", 0)])
def test_it_ends_as_the_program_does(code, status):
    assert subprocess.run([warm.python(), "-c", code]).returncode == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program(number):
    code = "import time; print(flush=True); time.sleep(600)"
    with subprocess.Popen([warm.python(), "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.communicate(timeout=300)  # The program holds the pipe until it ends.
    assert process.returncode == -number


def test_programs_start_with_torch_and_with_random_numbers_of_their_own():
    code = "import sys; assert 'torch' in sys.modules; import numpy, random, torch\n"
    code += "print(random.random(), numpy.random.rand(), torch.randint(2**62, ()).item())"
    first, second = (subprocess.check_output([warm.python(), "-c", code]).split() for _ in range(2))
    assert len({*first, *second}) == 6
