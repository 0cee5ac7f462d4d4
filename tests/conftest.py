import os
import signal

import pytest

# The tests run side by side, and most of their tensors are too small to gain from threads. Torch reads this as it is
# imported, and so do the processes that tests start. The tests that are about threads ask for more.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A job that a shell starts in the background ignores Ctrl-C, and so would the commands that tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Leaves the whole suite to xdist's choice, and runs a named part of it in pytest's own process."""
    paths = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    return None if paths & {config.rootpath, config.rootpath / "tests"} else 0


def pytest_collection_modifyitems(items):
    """Starts the longest file first, so that no worker is left to finish it alone."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/stand_in/test_profiles.py"))


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")


@pytest.fixture(scope="session")
def probe_package(tmp_path_factory):
    """Makes a folder that, on a process's path, installs the `PROBES` of a source file through the entry point."""

    def package(source):
        folder = tmp_path_factory.mktemp(source.stem)
        (folder / source.name).write_bytes(source.read_bytes())
        info = folder / f"{source.stem}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {source.stem}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[gradlint.probes]\n{source.stem} = {source.stem}:PROBES\n")
        return folder

    return package


@pytest.fixture
def one_thread():
    """For thousands of tiny ops, where threads that wait for each other cost more than the work."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def examined():
    import torch

    from gradlint.probes.registry import installed
    from gradlint.scan.cases import configured, make_case
    from gradlint.scan.run_case import examine

    def run(name, axes=None, fault=None, **settings):
        case = make_case(configured(installed().find(name), settings), axes, fault=fault)
        return examine(case, torch.device("cpu"))

    return run
