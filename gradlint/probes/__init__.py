"""What to run: one file per op family. Other packages write probes with the names exported here."""

from gradlint.call import draws
from gradlint.call.workload import Input, Workload
from gradlint.errors import Unsupported
from gradlint.probes.base import Probe, size

__all__ = ["Input", "Probe", "Unsupported", "Workload", "draws", "size"]
