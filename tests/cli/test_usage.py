"""Commands that start no worker."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gradlint.cli import main
from gradlint.probes.registry import installed

SAVED = str(Path(__file__).parents[1] / "report" / "version-1.json")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("scna", "scna"),
        ("scan --profil quick", "--profile"),
        ("scan --profile quik", "--profile: unknown profile 'quik'; did you mean 'quick'?"),
        ("scan --profile quick --config a.yaml", "not both"),
        ("scan --config absent.yaml", "absent.yaml: cannot read it"),
        ("scan --select linear,embeding", "--select: unknown probe 'embeding'; did you mean 'embedding'?"),
        ("scan --select ,", "--select: expected at least one value"),
        ("scan --dtype fp61", "--dtype: unknown dtype"),
        ("scan --seed 1.5", "--seed: expected a whole number"),
        ("scan --timeout 0", "--timeout: expected a number of seconds"),
        ("scan --fail-on always", "--fail-on"),
        ("scan --baseline absent.json", "absent.json: cannot read it"),
        ("probe roi_algn", "did you mean 'roi_align'?"),
        ("probe roi_align --roi 5", "--rois"),
        ("probe RoI-Align --rois 8,many", "--rois: expected a whole number, not 'many'"),
        ("scan --device GPU", "--device: expected a kind of device, such as cuda"),
        ("probe roi_align --sampling_ratio x", "--sampling-ratio: expected"),
        ("probe roi_align --rois 1e12", "GiB of host memory"),
        ("probe pad --mode constant --after 1e7", "GiB of host memory"),
        ("probe ddp --world-size 5000", "the limit is 64"),
        ("probe roi_align --fault over-acumulation", "did you mean 'over-accumulation'?"),
        ("probe embedding --tokens hto", "--tokens: unknown value 'hto'; did you mean 'hot'?"),
        ("report SAVED --format htlm", "did you mean 'html'?"),
        ("report SAVED --format html --json", "not both"),
        ("report SAVED --json --baseline SAVED", "--baseline works with"),
        ("report SAVED --select linear", "--select, in this report: unknown probe 'linear'"),
        ("report SAVED -o absent/page.html", "cannot write it"),
        ("diff SAVED", "Missing argument"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(args, message, capsys):
    assert main([SAVED if arg == "SAVED" else arg for arg in args.split()]) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_help_to_a_full_disk_gets_one_line_and_status_2():
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "gradlint", "--help"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1) and b"No space left" in done.stderr


def test_every_probe_has_help_that_names_its_params(capsys):
    for name, probe in installed().probes.items():
        assert main(["probe", name, "--help"]) == 0
        options = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
        assert len(set(options)) == len(options), f"a param of {name} hides an option"
        assert {f"--{param.replace('_', '-')}" for param in probe.param_names()} < set(options)


def test_list(capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert set(installed().probes) <= {line.split(" ")[0] for line in lines} and max(map(len, lines)) <= 80
    assert main(["list", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["probes"][0]["params"]["rois"] == 512


def test_shell_completion_offers_probes_and_their_params(monkeypatch, capsys):
    monkeypatch.setenv("_GRADLINT_COMPLETE", "complete_bash")
    for words, offered in (
        ("probe roi_a", "roi_align"),
        ("probe roi_align --ro", "--rois"),
        ("scan --profile q", "quick"),
    ):
        monkeypatch.setenv("COMP_WORDS", f"gradlint {words}")
        monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
        with pytest.raises(SystemExit):
            main([])
        assert capsys.readouterr().out.split() == [offered]


def test_these_never_import_torch_or_start_a_process():
    Path("bad.yaml").write_text("probes: {linear: , roi_align: {rois: 0}}")
    commands = [["--help"], ["--version"], ["list"], ["probe", "roi_align", "--help"], ["diff", SAVED, SAVED]]
    commands += [["report", SAVED, "--format", name] for name in ("table", "json", "markdown", "junit", "html")]
    script = f"""
import sys
from gradlint.cli import main
assert [main(args) for args in {commands!r}] == [0] * {len(commands)}
assert main(["scan", "--config", "bad.yaml"]) == 2
assert not {{"torch", "numpy", "gradlint.scan.runner"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["scan", "--version"])
def test_a_checkout_that_was_never_installed_says_so(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [])
    assert main([command]) == 2
    assert "is not installed: run `pip install .`" in capsys.readouterr().err
