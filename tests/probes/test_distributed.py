from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed import fsdp

from gradlint.errors import Unsupported
from gradlint.probes.distributed import sharder
from gradlint.probes.registry import installed
from gradlint.scan.cases import configured, make_case
from gradlint.scan.plan import plan
from gradlint.scan.runner import Runner

NO_FSDP2 = not hasattr(fsdp, "fully_shard")


@pytest.fixture(scope="module")
def runner(probe_package):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(probe_package(Path(__file__).with_name("distributed_mutants.py")))
        with Runner("cpu") as runner:
            yield runner


def test_every_variant_passes_on_stock_torch(runner):
    names = ("ddp", "fsdp", "collective", "distributed_scaler")
    results = runner.report([case for name in names for case in plan(installed().find(name), {})]).results
    assert {result.probe for result in results if result.status == "pass"} >= {*names} - {"fsdp"}
    for result in results:
        lacking = NO_FSDP2 and "fsdp" in (result.probe, result.target)
        assert result.status == ("skip" if lacking else "pass"), (result.id, result.message)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ddp", {"schedule": "no_sync", "dtype": "bfloat16"}),
        pytest.param("fsdp", {"clip": 0.5}, marks=pytest.mark.skipif(NO_FSDP2, reason="this torch has no FSDP2")),
        ("collective", {"target": "all_reduce", "dtype": "float16"}),
        ("distributed_scaler", {"target": "sharded"}),
    ],
)
def test_the_bug_that_a_probe_is_for_fails_it(runner, name, settings):
    case = make_case(configured(installed().find(name), settings))
    (result,) = runner.run([case.model_copy(update={"probe": f"broken_{name}"})])
    assert result.status == "fail", result.message


@pytest.mark.skipif(NO_FSDP2, reason="this torch has no FSDP2")
def test_fsdp_is_skipped_where_ranks_share_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "gloo")
    with pytest.raises(Unsupported, match="a device for each rank"):
        sharder(SimpleNamespace(is_cpu=False))
