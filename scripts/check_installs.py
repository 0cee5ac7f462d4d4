"""Installs the committed HEAD in each way and beside each torch, and uses it. Too heavy for CI.

    python scripts/check_installs.py python3.10=2.4.1 python3.13=latest ~/training/.venv/bin/python

Every check gets a new venv in a temporary folder, which borrows its torch through a .pth file.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
WAYS = ("wheel", "sdist", "git", "checkout", "editable", "lowest", "no-compiler")
TORCH = "import torch; print(torch.__version__, torch.__file__)"


class Failed(Exception):
    pass


def run(*command: object, cwd: Path | None = None, status: int = 0, **variables: str) -> str:
    """What a command printed, on both streams if it was meant to fail."""
    words = [str(word) for word in command]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | variables
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != status:
        raise Failed(f"`{' '.join(words)}` exited with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout + done.stderr if status else done.stdout.strip()


def new_venv(python: object, folder: Path) -> Path:
    run(python, "-m", "venv", folder)
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def site_packages(python: object) -> Path:
    return Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))


def with_torch(target: str, folder: Path) -> str:
    """A Python that has the torch that the target asks for."""
    python, _, version = target.partition("=")
    if version:
        python = str(new_venv(python, folder))
        run(python, "-m", "pip", "install", "torch" if version == "latest" else f"torch=={version}")
    return python


def build(folder: Path) -> None:
    """Builds the sdist from a clean clone, and the wheel from the sdist."""
    with tempfile.TemporaryDirectory() as scratch:
        clone, python = Path(scratch, "clone"), new_venv(sys.executable, Path(scratch, "venv"))
        run("git", "clone", SCRIPTS.parent, clone)
        run(python, "-m", "pip", "install", "build")
        run(python, "-m", "build", "--outdir", folder, clone)


def floors(wheel: Path) -> list[str]:
    """The lowest declared version of each dependency but torch."""
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    declared = re.findall(r"^Requires-Dist: ([\w-]+)>=([\d.]+)$", metadata, re.MULTILINE)
    return [f"{name}=={version}" for name, version in declared if name != "torch"]


def check(base: str, way: str, dist: Path, folder: Path) -> str:
    """Installs in one way beside the torch of `base`, and says what worked."""
    python, clone, elsewhere = new_venv(base, folder / "venv"), folder / "clone", folder / "elsewhere"
    # Python follows no .pth file inside a borrowed folder, so an editable gradlint there stays out of sight.
    (site_packages(python) / "borrowed.pth").write_text(f"{site_packages(base)}\n")
    run("git", "clone", SCRIPTS.parent, clone)
    elsewhere.mkdir()
    wheel, sdist = next(dist.glob("*.whl")), next(dist.glob("*.tar.gz"))
    install = (python, "-m", "pip", "install", "--no-compile")
    if way == "no-compiler":
        said = " ".join(run(*install, sdist, status=1, CXX=str(folder / "absent")).split())
        if "no working C++17 compiler was found" not in said:
            raise Failed(f"the message does not name the compiler:\n{said[-3000:]}")
        return "the message names the compiler"
    sources: dict[str, Sequence[object]] = {
        "wheel": [wheel],
        "sdist": [sdist],
        "git": [f"git+{clone.as_uri()}"],
        "checkout": [clone],
        "editable": ["--editable", clone],
        "lowest": [wheel, *floors(wheel)],
    }
    before = run(python, "-c", TORCH)
    run(*install, *sources[way])
    if (after := run(python, "-c", TORCH)) != before:
        raise Failed(f"torch was replaced: {before} became {after}")
    home = clone if way in ("checkout", "editable") else site_packages(python)
    inside = clone if way == "checkout" else elsewhere
    return run(python, SCRIPTS / "use_install.py", home, clone, cwd=inside)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "targets", nargs="+", metavar="PYTHON[=TORCH]", help="a Python that has torch, or one and a torch to download"
    )
    parser.add_argument(
        "--way", action="append", choices=WAYS, help="default: all for the first target, and wheel for the others"
    )
    parser.add_argument("--dist", type=Path, help="a folder with a wheel and an sdist of HEAD; default: build them")
    options = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as work:
        dist = (options.dist or Path(work, "dist")).resolve()
        if not options.dist:
            build(dist)
        for number, target in enumerate(options.targets):
            with tempfile.TemporaryDirectory() as torch_folder:
                base = with_torch(target, Path(torch_folder))
                for way in options.way or (WAYS if number == 0 else WAYS[:1]):
                    with tempfile.TemporaryDirectory() as folder:
                        try:
                            print(f"ok    {target} {way}: {check(base, way, dist, Path(folder))}", flush=True)
                        except Failed as failure:
                            failures += 1
                            print(f"FAIL  {target} {way}: {failure}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failed, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
