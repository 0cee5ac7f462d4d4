"""Wraps the private parts of torch's Python API that gradlint uses. tests/test_torch_private.py tests each wrapper.

Each file covers one part of torch, and the rest of gradlint imports every name from here. Aten ops whose names start
with an underscore are not wrapped: the rules and the fixes name them where they use them.
"""

# ruff: noqa: F401, F403

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_map_with_path

from gradlint.torch_private.autograd import *
from gradlint.torch_private.backends import *
from gradlint.torch_private.dispatcher import *
from gradlint.torch_private.distributed import *
from gradlint.torch_private.dynamo import *
from gradlint.torch_private.modes import *
from gradlint.torch_private.tensors import *
from gradlint.torch_private.testing import *
from gradlint.torch_private.torchscript import *
from gradlint.torch_private.training import *
from gradlint.torch_private.transforms import *
