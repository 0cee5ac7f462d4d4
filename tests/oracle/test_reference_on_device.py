"""Where the reference runs. Each script runs on the stand-in accelerator, in a process of its own."""

import textwrap

from tests.stand_in.launch import needs_stand_in, script

pytestmark = needs_stand_in

PRELUDE = """
import torch
import torch.nn.functional as F
import gradlint
from tests.oracle.planting import custom, result, spoiled

def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to("standin", dtype).requires_grad_()

torch.manual_seed(0)
"""


def run(profile, source):
    script(profile, PRELUDE + textwrap.dedent(source))


def test_a_large_sound_call_stays_on_the_device():
    run(
        "h100",
        """
        def block(x, weight):
            return F.dropout(F.layer_norm(F.linear(x, weight).relu(), (256,)), 0.1)

        syncs = []
        for rows, dtype in ((1500, torch.float32), (1500, torch.bfloat16), (6000, torch.float32)):
            x, weight = leaf(rows, 256, dtype=dtype), leaf(256, 256, dtype=dtype)
            with torch.standin.counted() as counts:
                found = result(block, x, weight)
            assert (found.status, found.reference_device) == ("pass", "standin:0"), found
            assert counts.bytes_to_host < (x.nbytes + weight.nbytes) / 100, counts
            syncs.append(counts.syncs)
        assert max(syncs) < 60, syncs
        assert "standin:0." in str(gradlint.check(torch.sin, x))
        assert result(torch.sin, leaf(100)).reference_device == "cpu"

        with gradlint.watch() as audit:
            F.gelu(leaf(600, 500)).square().sum().backward()
        (gelu,) = [each for each in audit.report.results if each.op == "gelu"]
        assert (gelu.status, gelu.reference_device, gelu.gradients[0].examined) == ("pass", "standin:0", 1), gelu
        """,
    )


def test_the_host_has_the_last_word_on_a_finding_where_it_fits():
    run(
        "h100",
        """
        from gradlint.oracle import judge

        x = leaf(600, 500)
        for in_float64 in (True, False):
            found = result(spoiled(lambda g: g * 1.02, in_float64=in_float64), x)
            assert (found.status, found.reference_device) == ("fail", "cpu"), found

        def wrong_in_the_devices_float64(g, x):
            return g * (1.02 if g.dtype == torch.float64 and not g.is_cpu else 1)

        assert result(custom(torch.clone, wrong_in_the_devices_float64), x).status == "pass"

        judge._MOST_CONFIRMED = 1000
        for in_float64, cause in ((True, "disagrees with its forward"), (False, "scaled")):
            found = result(spoiled(lambda g: g * 1.02, in_float64=in_float64), x)
            assert (found.status, found.cause, found.reference_device) == ("fail", cause, "standin:0"), found
            assert "too large to confirm" in found.note
        """,
    )


def test_the_host_takes_over_where_the_device_cannot_serve():
    run(
        "h100",
        """
        from gradlint.device import float64

        x = leaf(600, 500)
        by_numpy = custom(lambda x: torch.from_numpy(x.detach().numpy() * 2), lambda g, x: g * 2)
        found = result(lambda x: x * 2, x, reference=by_numpy)
        assert (found.status, found.reference_device) == ("pass", "cpu"), found

        def hungry(x):
            if x.dtype == torch.float64 and not x.is_cpu:
                raise torch.cuda.OutOfMemoryError("out of memory")
            return x.sin()

        found = result(hungry, x)
        assert (found.status, found.reference_device) == ("pass", "cpu"), found

        gelu = F.gelu
        F.gelu = lambda x: gelu(x) if x.is_cpu else gelu(x.float()).to(x.dtype)
        float64.has_sound_float64.cache_clear()
        assert result(torch.sin, x).reference_device == "cpu"
        """,
    )


def test_a_device_without_float64_keeps_the_host_reference():
    run(
        "apple",
        """
        found = result(lambda x: F.dropout(x.sin(), 0.1), leaf(600, 500))
        assert (found.status, found.reference_device) == ("pass", "cpu"), found
        """,
    )
