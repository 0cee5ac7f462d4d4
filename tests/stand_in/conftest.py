import os

# These tests need a process that has the stand-in. test_profiles.py starts one for each profile.
collect_ignore = [] if os.environ.get("STAND_IN") else ["on_device"]
