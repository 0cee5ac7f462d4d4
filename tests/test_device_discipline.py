"""With no accelerator at hand, a pretend one holds every probe, and the oracle, to what a real one demands."""

import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradlint.probes import Input, Probe, Workload, registry
from gradlint.scan.cases import configured, make_case
from gradlint.scan.plan import plan
from gradlint.scan.run_case import examine

DEVICE = torch.device("cpu", 1)
# These may take a host tensor beside a device one on real devices too.
CROSSING = {"to", "copy_", "__getitem__", "__setitem__", "ctc_loss", "_pack_padded_sequence", "lstm", "gru"}


class Pretend(TorchFunctionMode):
    """Memory that was made with `device=DEVICE`, or from such memory, is on the device."""

    def __init__(self):
        super().__init__()
        self.storages = {}
        self.offences = []

    def there(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage()._cdata in self.storages

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        name, given = fn.__name__, tree_leaves((args, kwargs or {}))
        tensors = [value for value in given if isinstance(value, torch.Tensor)]
        there = any(map(self.there, tensors))
        if name == "__get__" and fn.__self__.__name__ == "device" and there:
            return DEVICE
        devices = [torch.device(v) for v in given if isinstance(v, torch.device) or (type(v) is str and v == "cpu")]
        if name == "cpu" or devices:
            there = devices == [DEVICE]
        elif name in ("to", "copy_"):
            there = self.there(tensors[-1 if name == "to" else 0])
        elif there and name not in CROSSING and any(t.dim() and not self.there(t) and not t.is_sparse for t in tensors):
            self.offences.append(f"{name} mixes host and device tensors")
        result = fn(*args, **(kwargs or {}))
        if name in ("cpu", "to") and there != self.there(args[0]):
            if self.there(args[0]) and result.dtype == torch.float64:
                self.offences.append("float64 is made on the way from the device")
            result = result.clone()
        return tree_map_only(torch.Tensor, lambda tensor: self.place(tensor, name), result) if there else result

    def place(self, tensor, name):
        # Torch's own GradScaler does this, and what a device makes of it is what the probe examines.
        if tensor.dtype == torch.float64 and not any(
            frame.f_globals["__name__"] == "torch.amp.grad_scaler" for frame, _ in traceback.walk_stack(None)
        ):
            self.offences.append(f"{name} puts float64 on the device")
        if tensor.layout == torch.strided:
            self.storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor


def offences(case):
    with Pretend() as mode:
        result = examine(case, DEVICE)
    assert result.status != "error", (result.id, result.message)
    assert mode.storages or result.status == "skip"
    return mode.offences


@pytest.mark.parametrize("probe", registry.installed().probes.values(), ids=lambda probe: probe.name)
def test_no_probe_sends_float64_to_the_device_or_mixes_devices(probe):
    cases = plan(probe, {"dtype": ["float32"]})
    if cases[0].ranks > 1:
        pytest.skip("needs several ranks")
    assert {case.id: found for case in cases if (found := set(offences(case)))} == {}


@pytest.mark.parametrize(
    ("fn", "offence"),
    [
        (lambda input: input * torch.arange(4), "mul mixes host and device tensors"),
        (lambda input: input.double().float(), "double puts float64 on the device"),
        (lambda input: input * torch.arange(4, device=input.device), None),
    ],
)
def test_the_pretend_device_sees_both_offences(fn, offence, monkeypatch):
    class Careless(Probe):
        name = "careless"

        def workload(self):
            return Workload(fn, {"input": Input((4,))})

    monkeypatch.setitem(registry.installed().probes, "careless", Careless)
    assert next(iter(offences(make_case(configured(Careless, {})))), None) == offence
