import pytest

from gradlint.errors import InputError
from gradlint.probes.registry import installed
from gradlint.scan import axes
from gradlint.scan.config import file

CLEAN = """\
seed: 3
flags:
  tf32: false
probes:
  roi_align: {rois: [8, 1000], aligned: true, dtype: float16}
  layer_norm: {mean: 0.00001, dtype: float16}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def loaded(content):
        path = tmp_path / "my.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        config = file.load(path.relative_to(tmp_path))
        config.validate()
        return config

    return loaded


def test_a_list_sweeps_a_param(load):
    config = load(CLEAN)
    cases, unplanned = config.planned()
    assert {case.params["rois"] for case in cases if case.probe == "roi_align"} == {8, 1000}
    assert {(case.dtype, case.seed) for case in cases} == {("float16", 3)}
    assert config.flags.tf32 is False and unplanned == []


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\xa0"),
        "---\n# mine\n" + CLEAN.replace("\n", "  # why\n"),
        CLEAN + "axes:\ndevice: ~\ndtype:\n",
        CLEAN.replace("0.00001", "1e-5").replace("1000", "1e3"),
        CLEAN.replace("1000", "1_000").replace("[8", "['08'"),
        CLEAN.replace("true", "Yes").replace("false", "off"),
        CLEAN.replace("roi_align", "RoI-Align").replace("rois", "ROIS").replace("seed", "Seed"),
        *(CLEAN.replace("float16", name) for name in ("fp16", "Half", "torch.float16", "[fp16, half]")),
        "x-half: &half {dtype: fp16, mean: 7}\n" + CLEAN.replace("0.00001, dtype: float16", "0.00001, <<: *half"),
        CLEAN.replace("dtype: float16", "dtype: &t float16", 1).replace("dtype: float16", "dtype: *t"),
        CLEAN.replace("  roi", "- roi").replace("  layer", "- layer"),
    ],
    ids=range(17),
)
def test_other_spellings_give_the_clean_result(load, content):
    clean, other = load(CLEAN), load(content)
    assert other.planned() == clean.planned() and other.flags == clean.flags


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2", "my.yaml:2: duplicate key 'seed'"),
        ("probes:\n  roi_align:\n  roi-align:", "my.yaml:3: probes: duplicate key 'roi-align'"),
        ("probes: [linear, Linear]", "my.yaml:1: probes: 'linear' is listed twice"),
        ("probs: all", "my.yaml:1: unknown key 'probs'; did you mean 'probes'?"),
        ("probes: [roi_algn]", "my.yaml:1: probes: unknown probe 'roi_algn'; did you mean 'roi_align'?"),
        ("probes:\n  roi_align:\n    roi: 3", "my.yaml:3: roi_align: unknown param 'roi'; did you mean 'rois'?"),
        ("probes: {roi_align: {rois: many}}", "my.yaml:1: roi_align.rois: expected a whole number"),
        ("probes: {roi_align: {rois: true}}", "my.yaml:1: roi_align.rois: expected a whole number"),
        ("probes: {roi_align: {rois: 2.5}}", "my.yaml:1: roi_align.rois: expected a whole number"),
        ("probes: {roi_align: {rois: [[1]]}}", "my.yaml:1: roi_align.rois: expected a plain value, not a list"),
        ("probes: {roi_align: {rois: []}}", "my.yaml:1: roi_align.rois: expected at least one value"),
        ("probes: {roi_align: {rois: 1e12}}", "GiB of host memory"),
        ("probes: {roi_align: 512}", "my.yaml:1: roi_align: expected lines of the form `key: value`"),
        ("probes: {roi_align: {target: tv}}", "roi_align.target: unknown target 'tv'"),
        ("probes: {cdist: {dtype: half}}", "cdist runs in float32, not in float16"),
        (f"probes: {{layer_norm: {{rows: &n {list(range(1, 102))}, features: *n}}}}", "the limit is 10,000"),
        ("probes:\n  roi_align:\n    rois: 8, 512", "not '8, 512'; a list is written [8, 512]"),
        ("probes: {layer_norm: {mean: .nan}}", "my.yaml:1: layer_norm.mean: expected a finite number"),
        ("probes: {roi_align: {aligned: 2}}", "my.yaml:1: roi_align.aligned: expected true or false"),
        ("device: 0", "my.yaml:1: device: expected a kind of device"),
        ("probes: []", "expected at least one probe"),
        ("seeds: [0, 1]", "`seeds` is how many"),
        ("seed: -1", "my.yaml:1: seed: expected a whole number from 0"),
        ("timeout: .nan", "my.yaml:1: timeout: expected a number of seconds"),
        ("dtype: float64", "float64 is the reference"),
        ("axes: [layuot]", "unknown axis 'layuot'; did you mean 'layout'?"),
        ("axes: eager\ncases: choosen", "my.yaml:2: cases: unknown value 'choosen'; did you mean 'chosen'?"),
        ("axes: all\ncases: chosen", "my.yaml:2: cases: the cases are chosen from those of `axes: eager`"),
        ("flags: {tf32: maybe}", "my.yaml:1: flags.tf32: expected true or false, not 'maybe'"),
        ("flags: {tf23: true}", "did you mean 'tf32'?"),
        ("seed: 1\nprobes: [linear", "my.yaml:2: not valid YAML"),
        ("seed: 1\n---\nseed: 2", "expected a single document"),
        ("- linear", "expected lines of the form"),
        ("# nothing", "the config is empty"),
        ("# café".encode("latin-1"), "not UTF-8 text"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        ("#" * (file.MAX_BYTES + 1), "larger than the limit"),
        ("seed: !!python/name:os.getpid ''", "expected a whole number"),
    ],
    ids=range(38),
)
def test_a_bad_config_gets_one_line(load, content, message):
    with pytest.raises(InputError) as caught:
        load(content)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_aliases_that_multiply_are_never_expanded(load):
    layers = [f"x-{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 30)]
    assert load("\n".join(["x-0: &a0 {tf32: true}", *layers, "flags: *a29"])).flags.tf32


def test_the_shipped_profiles():
    quick, default, deep = map(file.profile, ("quick", "Default", "deep"))
    founding = ["roi_align", "embedding", "embedding_bag", "sync_batch_norm", "layer_norm", "grad_scaler"]
    assert (list(quick.probes), quick.axes) == (founding, ())
    assert (list(default.probes), default.axes, default.seeds) == (list(installed().probes), axes.EAGER, 1)
    assert (deep.probes, deep.axes, deep.seeds) == (default.probes, axes.ALL, 3)
    assert (quick.cases, default.cases, deep.cases) == ("all", "chosen", "all")
