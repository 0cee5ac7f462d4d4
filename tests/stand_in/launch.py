"""Starts processes that have the stand-in. A process cannot unload a device, so pytest's own never loads it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent
PROFILES = ("h100", "mi250", "apple")
needs_stand_in = pytest.mark.skipif(
    sys.platform != "linux" or torch.__version__ < "2.11", reason="the stand-in needs Linux and torch 2.11 or later"
)


def environment(profile, **variables):
    """Returns the environment in which `import torch` loads this profile as the device "standin"."""
    path = [str(FOLDER), str(FOLDER.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"STAND_IN": profile, "PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"} | variables


def python(profile, *arguments, cwd=None, **variables):
    """Runs Python with these arguments, and returns the finished process."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(profile, **variables), cwd=cwd, capture_output=True, text=True)


def script(profile, source, **variables):
    """Runs source code, fails the test if it raises, and returns what it printed."""
    finished = python(profile, "-c", textwrap.dedent(source), **variables)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
