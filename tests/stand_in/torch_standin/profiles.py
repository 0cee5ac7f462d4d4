"""What sets each imitated device apart. The files that act on a field cite its source."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    imitates: str
    # The row of gradlint's device layer that the device takes.
    backend: str
    capability: tuple[int, int] | None
    device_count: int


PROFILES = {
    "h100": Profile("an NVIDIA H100", "cuda", (9, 0), device_count=2),
    "mi250": Profile("an AMD MI250", "rocm", (9, 0), device_count=2),
    "apple": Profile("an Apple GPU", "mps", None, device_count=1),
}
FAULTS = ("no_driver", "no_kernel_image", "peer_copy")

if os.environ["STAND_IN"] not in PROFILES:
    raise ValueError(f"STAND_IN must be one of {', '.join(PROFILES)}")
if os.environ.get("STAND_IN_FAULT", FAULTS[0]) not in FAULTS:
    raise ValueError(f"STAND_IN_FAULT must be one of {', '.join(FAULTS)}")
chosen = PROFILES[os.environ["STAND_IN"]]
fault = os.environ.get("STAND_IN_FAULT")
