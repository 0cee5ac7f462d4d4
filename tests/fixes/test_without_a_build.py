"""`patch()` on the stand-in accelerator, which has no build of the kernels, so that their formulas run there."""

import pytest

from tests.stand_in.launch import FOLDER, needs_stand_in, python


@needs_stand_in
@pytest.mark.parametrize("profile", ["mi250", "apple"])
def test_the_formulas_cure_on_the_device(profile):
    tests = FOLDER.parent / "fixes" / "on_stand_in.py"
    finished = python(profile, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests)
    assert finished.returncode == 0, finished.stdout + finished.stderr
