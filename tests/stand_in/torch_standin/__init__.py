"""A stand-in accelerator for gradlint's tests. docs/imitations.md says what it imitates and how to use it.

With the folder above this one on PYTHONPATH, `import torch` calls `autoload`, as it does for any out-of-tree backend.
"""

import os


def autoload():
    if os.environ.get("STAND_IN"):
        from torch_standin.install import install

        install()
