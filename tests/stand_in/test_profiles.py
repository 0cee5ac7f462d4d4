"""Runs the tests of on_device/ on each profile of the stand-in."""

import pytest

from tests.stand_in.launch import FOLDER, PROFILES, needs_stand_in, python


@needs_stand_in
@pytest.mark.parametrize("profile", PROFILES)
def test_the_tests_on_the_device_pass(profile):
    finished = python(profile, "-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER / "on_device")
    assert finished.returncode == 0, finished.stdout + finished.stderr
