import re
import subprocess
import sys
from os import environ, pathsep
from pathlib import Path

import pytest

from gradlint.errors import InputError
from gradlint.probes import catalogue
from gradlint.probes.registry import installed

GOOD = """
from gradlint.probes import Input, Probe, Workload, size

def cube(input):
    return input**3

class Cube(Probe):
    '''Cubes.'''
    name = "cube"
    length: int = size(9, "Elements.")

    def workload(self):
        return Workload(cube, {"input": Input((self.length,))})

PROBES = Cube
"""


def test_names_are_found_as_people_type_them():
    assert installed().find(" ROI-Align").name == "roi_align"
    with pytest.raises(InputError, match="did you mean 'layer_norm'"):
        installed().find("layernorm")


def test_a_broken_package_is_reported_and_the_others_load(probe_package, tmp_path):
    sources = {"good": GOOD, "raises": "1 / 0", "wrong": "PROBES = [3]", "taken": GOOD.replace('"cube"', '"linear"')}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    path = pathsep.join(str(probe_package(tmp_path / f"{name}.py")) for name in sources)
    script = "from gradlint.probes.registry import installed as i; print('cube' in i().probes, *i().broken.values())"
    printed = subprocess.check_output([sys.executable, "-c", script], env=environ | {"PYTHONPATH": path}, text=True)
    assert printed.startswith("True")
    for reason in ("ZeroDivisionError", "expected a subclass", "already a probe called 'linear'"):
        assert reason in printed


def test_the_catalogue_has_every_probe_of_the_package_once():
    folder = Path(catalogue.__file__).parent
    sources = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.py"))
    declared = re.findall(r'^    name = "(\w+)"$', sources, re.MULTILINE)
    assert sorted(probe.name for probe in catalogue.PROBES) == sorted(declared) != []
