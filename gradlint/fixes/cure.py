"""Tries a cure on the call that needs one."""

from gradlint.call.call import Call
from gradlint.fixes.patch import patch
from gradlint.oracle.judge import judge
from gradlint.oracle.reference.runs import Reference


def is_cured(call: Call, name: str, reference: Reference | None = None) -> bool:
    """Returns whether the call passes under `patch(name)`. A cure that cannot run is no cure."""
    try:
        with patch(name):
            run = call.run()
        return judge(call, run, reference, explain=False).status == "pass"
    except Exception:
        return False
