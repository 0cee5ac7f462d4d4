import pytest
import torch

from gradlint import torch_private


def test_every_batch_norm_layer_has_one_base():
    for layer in (torch.nn.BatchNorm1d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm):
        assert issubclass(layer, torch_private.BatchNormBase)


def test_unregister_removes_a_kernel_while_the_library_is_still_held():
    schemas = torch.library.Library("gradlint_unregister", "DEF")
    schemas.define("double(Tensor x) -> Tensor")
    kernels = torch.library.Library("gradlint_unregister", "IMPL")
    kernels.impl("double", lambda x: 2 * x, "CPU")
    assert torch.ops.gradlint_unregister.double(torch.ones(())) == 2
    torch_private.unregister(kernels)
    with pytest.raises(NotImplementedError):
        torch.ops.gradlint_unregister.double(torch.ones(()))


def test_assert_on_device_stops_only_a_false_condition():
    torch_private.assert_on_device(torch.tensor(True))
    with pytest.raises(RuntimeError):
        torch_private.assert_on_device(torch.tensor(False))
