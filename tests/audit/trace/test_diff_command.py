import base64
import json
import re
import zlib
from functools import partial
from pathlib import Path

import pytest

from gradlint.cli import main
from gradlint.report.trace import records
from tests.audit.trace.training import train
from tests.report.browser import CHROMIUM, title_after

HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J"


def written(report, name, **changes):
    Path(name).write_text(report.model_copy(update=changes).model_dump_json())
    return name


def renamed(report):
    text = records.unpacked(report.trace).model_dump_json().replace("blocks.1.proj", json.dumps(HOSTILE)[1:-1])
    return records.packed(records.Trace.model_validate_json(text))


@pytest.fixture(scope="module")
def faulty(traced):
    return traced(partial(train, "wrong_backward"))


@pytest.fixture
def pair(plain, faulty):
    """These differ in their traces alone, and have a module with a hostile name."""
    return written(plain, "old.json", trace=renamed(plain)), written(plain, "new.json", trace=renamed(faulty))


def test_the_status_is_1_only_if_the_runs_part(pair, capsys):
    assert main(["diff", pair[0], pair[0]]) == 0
    assert capsys.readouterr().out.startswith("The runs agree")
    assert main(["diff", *pair]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("The runs part on step 1, in the backward pass.") and "\x1b" not in printed
    assert main(["diff", *pair, "--fail-on", "never"]) == 0


def test_json_and_markdown_have_the_parting(pair, capsys):
    main(["diff", *pair, "--json"])
    (parting,) = json.loads(capsys.readouterr().out)["runs"]["partings"]
    assert (parting["kind"], parting["step"], parting["module"]) == ("backward", 1, f"LM.{HOSTILE}")
    main(["diff", *pair, "--format", "markdown"])
    printed = capsys.readouterr().out
    assert printed.startswith("## gradlint: The runs part on step 1") and "\\<img" in printed


def test_a_report_without_a_trace_is_said_not_to_be_compared(plain, capsys):
    assert main(["diff", written(plain, "old.json", trace=None), written(plain, "new.json")]) == 0
    assert capsys.readouterr().out.startswith("The runs' values were not compared.\nnote  OLD has no trace")


def test_weights_that_cannot_be_compared_give_status_3(plain, capsys):
    trace = records.unpacked(plain.trace)
    steps = tuple(step.model_copy(update={"weights": step.weights[1:]}) for step in trace.steps)
    fewer = records.packed(trace.model_copy(update={"steps": steps}))
    assert main(["diff", written(plain, "old.json"), written(plain, "new.json", trace=fewer)]) == 3
    assert "LM.embed.weight" in capsys.readouterr().out
    for new, is_complete in (("new.json", False), ("old.json", True)):
        main(["diff", "old.json", new, "--json"])
        runs = json.loads(capsys.readouterr().out)["runs"]
        assert not runs["partings"] and runs["complete"] is is_complete


@pytest.mark.parametrize(
    "trace",
    [
        "not base64 é",
        base64.b64encode(b"not zlib").decode(),
        base64.b64encode(zlib.compress(b'{"seed": 0, "steps": [{"number": -1}]}')).decode(),
        base64.b64encode(zlib.compress(b" " * 5000)).decode(),
    ],
)
def test_a_damaged_or_huge_trace_is_refused_by_the_files_name(plain, trace, capsys, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 4096)
    assert main(["diff", written(plain, "old.json", trace=trace), written(plain, "new.json")]) == 2
    assert "old.json: its trace" in capsys.readouterr().err


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_page_plots_the_gap_by_depth_and_by_step(pair, tmp_path):
    main(["diff", *pair, "-o", "gaps.html"])
    page = Path("gaps.html").read_text(encoding="utf-8")
    assert "<img" not in page and not re.search(r"\b(src|href)=[\"']|url\(|@import", page)
    driver = """<script>
    const heights = (id) => [...document.querySelectorAll(`#${id} circle`)].map((mark) => mark.cy.baseVal.value);
    const first = heights("by-depth");
    choice.value = 2;
    choice.dispatchEvent(new Event("input"));
    document.title = JSON.stringify({ first, second: heights("by-depth"), steps: heights("by-step") });
    </script>"""
    seen = title_after(page + driver, tmp_path)
    # The forward pass of the first step has no gap, and that of the second has.
    assert len(set(seen["first"][:30])) == 1 and min(seen["first"]) < seen["first"][0]
    assert len(set(seen["second"][:30])) > 5 and len(seen["steps"]) == 8
