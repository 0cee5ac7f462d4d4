"""The oracle: how much worse is this run than a correctly rounded kernel?"""

from gradlint.oracle.causes import Experiments
from gradlint.oracle.reference import Reference
from gradlint.oracle.run import Run, run_once
from gradlint.oracle.verdict import Verdict, judge

__all__ = ["Experiments", "Reference", "Run", "Verdict", "judge", "run_once"]
