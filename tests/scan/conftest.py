import os
import runpy
import time
from pathlib import Path

import pytest

from gradlint.scan.cases import make_case
from gradlint.scan.runner import Runner
from gradlint.scan.runner.outcomes import Limits

SOURCE = Path(__file__).with_name("misbehaving.py")


@pytest.fixture(scope="session")
def misbehaving_folder(probe_package):
    return probe_package(SOURCE)


@pytest.fixture(scope="session")
def case():
    (probe,) = runpy.run_path(str(SOURCE))["PROBES"]
    return lambda how="well", axes=None, **params: make_case(probe(how=how, **params), axes)


@pytest.fixture(scope="session")
def shared_runner(misbehaving_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(misbehaving_folder)
        patch.setenv("OMP_NUM_THREADS", "2")
        runner = Runner("cpu", workers=1).__enter__()
    yield runner
    runner.__exit__()


@pytest.fixture
def runner(shared_runner, misbehaving_folder, monkeypatch):
    """One fork server serves every test, and each test starts with no worker."""
    monkeypatch.syspath_prepend(misbehaving_folder)
    # Where workers are spawned, each reads the environment as it is then.
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    shared_runner.limits = Limits(60)
    shared_runner.pool.stop_all()
    return shared_runner


@pytest.fixture
def command_env(misbehaving_folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(misbehaving_folder), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture
def wait_until():
    def wait(condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    return wait
