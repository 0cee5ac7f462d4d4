"""How a step rule's results come out in each format, and against a baseline."""

import json

import pytest

from gradlint.cli import main
from gradlint.report import store
from gradlint.report.baseline.compare import compare
from gradlint.report.formats import html, junit, markdown
from gradlint.report.rule_advice import DESCRIPTIONS
from gradlint.results import RuleName


@pytest.fixture
def report_with(audit, loop, layers):
    def report_with(constants):
        def loss(x):
            hidden = layers[0](x)
            first, second = hidden.abs().mean(), hidden.square().mean()
            first = first.item() if constants > 0 else first
            second = second.item() if constants > 1 else second
            return layers[1](hidden).square().mean() + first + second

        return audit(loop(loss, *layers))

    return report_with


@pytest.mark.parametrize("render", [str, markdown.render, junit.render, html.render])
def test_every_format_gives_each_findings_line(report_with, render):
    report = report_with(2)
    lines = {finding.source.rpartition("/")[2] for finding in report.findings}
    text = render(report).replace("\\", "")
    assert len(lines) == 2 and all(line in text for line in lines) and "gradlint explain constant-loss-term" in text


def test_a_baseline_accepts_its_own_finding_and_no_other(report_with):
    def kinds(old, new):
        return [change.kind for change in compare(report_with(old), report_with(new)).changes]

    assert (kinds(1, 1), kinds(0, 1), kinds(1, 2), kinds(1, 0)) == ([], ["new"], ["new"], ["fixed"])


def test_every_rule_is_described_and_in_the_manual(request):
    manual = (request.config.rootpath / "docs" / "step-rules.md").read_text(encoding="utf-8")
    assert set(DESCRIPTIONS) == set(RuleName) and all(f"`{rule}`" in manual for rule in RuleName)


@pytest.mark.parametrize("name", ["step", "constant-loss-term"])
def test_a_saved_report_is_selected_by_probe_or_by_rule(report_with, capsys, name):
    store.save(report_with(1))
    assert main(["report", "--json", "--select", name]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert {result["probe"] for result in results} == {"step"} and (len(results) > 1) == (name == "step")
