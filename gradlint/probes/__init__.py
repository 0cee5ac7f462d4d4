"""What to run: one file per op family. Other packages write probes with the names exported here."""

from gradlint.errors import Unsupported
from gradlint.probes.base import Probe, size
from gradlint.workload import Input, Workload, draws

__all__ = ["Input", "Probe", "Unsupported", "Workload", "draws", "size"]
