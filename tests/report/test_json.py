import json
from pathlib import Path

import jsonschema
import pytest

from gradlint.errors import InputError
from gradlint.report import store
from gradlint.report.formats import html, junit, markdown
from gradlint.report.formats import json as as_json
from gradlint.report.json import schema

SCHEMA = Path(__file__).parents[2] / "docs" / "report.schema.json"
VERSION_1 = Path(__file__).with_name("version-1.json")


def test_the_published_schema_is_in_step():
    advice = "run: python -m gradlint.report.json > docs/report.schema.json"
    assert json.loads(SCHEMA.read_text()) == json.loads(schema()), advice


def test_reports_follow_the_schema_and_round_trip(mixed, hostile):
    for report in mixed, hostile:
        jsonschema.validate(json.loads(as_json.render(report)), json.loads(schema()))
        for encoding in "utf-8", "utf-8-sig", "utf-16":
            assert store.parse(as_json.render(report).encode(encoding), "file") == report


def test_a_number_that_is_not_finite_is_null(report, result):
    text = as_json.render(report(result(tensor={"ratio": float("inf"), "error": float("nan")})))
    gradient = json.loads(text, parse_constant=pytest.fail)["results"][0]["gradients"][0]
    assert gradient["ratio"] is None and gradient["error"] is None


def test_a_saved_version_1_report_still_loads_and_renders():
    jsonschema.validate(json.loads(VERSION_1.read_text()), json.loads(schema()))
    report = store.load(VERSION_1)
    assert [finding.dtype for finding in report.findings] == ["bfloat16"]
    for render in str, as_json.render, markdown.render, junit.render, html.render:
        assert report.findings[0].id in render(report)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (VERSION_1.read_bytes()[:700], "truncated"),
        (b"", "not a gradlint report"),
        (b"\x89PNG\r\n", "not a gradlint report"),
        (b"[" * 100_000, "not a gradlint report"),
        (b"[1, 2]", "no schema_version"),
        (b'{"tests": []}', "no schema_version"),
        (b'{"schema_version": 2, "anything": 1}', "upgrade gradlint"),
        (b'{"schema_version": 1, "results": []}', "environment"),
        (VERSION_1.read_bytes().replace(b'"pass"', b'"good"'), r"results\.0\.status"),
    ],
    ids=range(9),
)
def test_a_bad_report_gets_one_line(content, said):
    with pytest.raises(InputError, match=f"^old.json: [^\n]*{said}[^\n]*$"):
        store.parse(content, "old.json")
