"""No CPU kernel touches memory outside its inputs and outputs."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.targets import every_target

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")


def python(*arguments):
    command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def assert_within_bounds(target, seeds):
    done = python("-m", "support.fenced", target, *seeds)
    assert done.stdout.splitlines()[-1:] == ["All within bounds."], done.stderr


def test_the_default_target_stays_within_bounds():
    assert_within_bounds("default", range(4))


@pytest.mark.slow
@every_target
def test_every_target_stays_within_bounds(target):
    assert_within_bounds(target.name, range(4, 28))


def test_the_fence_stops_a_read_of_one_more_byte():
    program = (
        "from support.fenced import *; x = fenced(np.ones(3), True);"
        "print(len(ctypes.string_at(x.data_ptr, 24)), flush=True); ctypes.string_at(x.data_ptr, 25)"
    )
    done = python("-c", program)
    assert (done.stdout, done.returncode < 0) == ("24\n", True)
