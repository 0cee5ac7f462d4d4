"""What a run on a device does beyond one on the host. Each test is one process with the stand-in."""

from tests.stand_in.launch import needs_stand_in, script

pytestmark = needs_stand_in


def test_recycled_device_memory_is_poisoned_within_a_bound():
    source = """
        import torch
        from gradlint.call import variations
        from gradlint.call.call import Call
        from gradlint.call.layouts import MOST_DIRTY_BYTES, dirty_memory

        device = torch.device("standin", 0)

        class ForgetsToWrite(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sum())
            backward = staticmethod(lambda ctx, grad: grad.new_empty(3000))

        def call(fn):
            x = torch.ones(3000, requires_grad=True)
            return Call(fn, {"x": x}, lambda name, y: torch.ones(y.shape), device, placement={"x": device})

        # No input has the size of this output.
        call(lambda x: x.detach().repeat(50)).run()
        assert call(lambda x: x.new_empty(150_000)).run().outputs["output"].isnan().all()

        # The sound call leaves the right answer in the block that the faulty one is given.
        assert call(lambda x: x.sum()).run().gradients["x"].eq(1).all()
        faulty = call(lambda x: ForgetsToWrite.apply(x))
        assert faulty.run().gradients["x"].isnan().all()
        assert variations.on_zeroed_memory(faulty).run().gradients["x"].eq(0).all()

        torch.accelerator.empty_cache()
        before = torch.accelerator.memory_reserved()
        dirty_memory([100 << 20, 1 << 40], device)
        assert 0 < torch.accelerator.memory_reserved() - before <= MOST_DIRTY_BYTES
    """
    script("h100", source)


def test_an_op_that_falls_back_to_the_cpu_never_passes_for_the_device():
    source = """
        import sys, warnings
        import pytest, torch, gradlint
        from torch.nn.functional import adaptive_max_pool3d

        x = torch.randn(1, 2, 4, 4, 4, generator=torch.Generator().manual_seed(0)).to("standin").requires_grad_()
        # torch warns only of the first fallback in a process.
        adaptive_max_pool3d(x, 2)
        report = gradlint.check(lambda x: adaptive_max_pool3d(x, 2), x)
        assert report.results[0].status == "skip" and not report.ok
        assert "adaptive_max_pool3d" in report.results[0].message and "fell back" in report.results[0].message
        assert report.environment.flags["PYTORCH_ENABLE_MPS_FALLBACK"] == "1" and report.environment.backend == "mps"
        assert not torch.is_warn_always_enabled()

        (wrong,) = gradlint.check(lambda x: adaptive_max_pool3d(x * x.detach(), 2), x).results
        assert wrong.status == "fail" and "fell back" in wrong.note

        with pytest.warns(UserWarning, match="the user's own"):
            assert gradlint.check(lambda x: warnings.warn("the user's own") or x.sin(), x).ok

        with gradlint.watch() as audit:
            adaptive_max_pool3d(x.sin(), 2).backward(torch.ones(1, 2, 2, 2, 2, device="standin"))
        statuses = {r.op: r.status for r in audit.report.results if not r.is_of_step_rule}
        assert statuses == {"sin": "pass", "adaptive_max_pool3d": "skip"}

        def falling_back(*arguments, **options):
            adaptive_max_pool3d(x.detach(), 2)
            sgd(*arguments, **options)

        module = sys.modules["torch.optim.sgd"]
        sgd, module.sgd = module.sgd, None
        with gradlint.watch(), pytest.raises(TypeError):
            torch.optim.SGD([x], lr=0.5).step()
        module.sgd = falling_back
        with gradlint.watch() as audit:
            torch.optim.SGD([x], lr=0.5).step()
        steps = [r for r in audit.report.results if r.op == "SGD.step" and "fell back" in r.message]
        assert [step.status for step in steps] == ["skip"], audit.report.results
        assert not torch.is_warn_always_enabled()
    """
    script("apple", source, PYTORCH_ENABLE_MPS_FALLBACK="1")


def test_patch_reaches_an_out_of_tree_device_and_cures_there():
    source = """
        import torch, gradlint

        def gradient():
            table = torch.zeros(8, 4, dtype=torch.bfloat16, device="standin", requires_grad=True)
            tokens = torch.zeros(4096, dtype=torch.long, device="standin")
            torch.nn.functional.embedding(tokens, table).sum().backward()
            return table.grad[0, 0].item()

        with gradlint.patch("embedding"), torch.standin.counted() as counts:
            assert gradient() == 4096
        assert counts.syncs == 1  # for the one number that the test reads
    """
    script("mi250", source)
