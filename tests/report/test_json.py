import json
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_origin

import jsonschema
import pytest
from pydantic import JsonValue, ValidationError

from gradlint import results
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


RECORDS = [model for model in vars(results).values() if isinstance(model, type) and issubclass(model, results.Record)]
CONTAINERS = [
    (model, name, get_origin(field.annotation))
    for model in RECORDS
    for name, field in model.model_fields.items()
    if get_origin(field.annotation) in (tuple, list, dict)
]


@pytest.mark.parametrize(("model", "name", "container"), CONTAINERS)
def test_every_list_and_dict_of_a_report_stops_at_its_first_bad_item(model, name, container):
    nonsense = dict.fromkeys("abc") if container is dict else [None] * 3
    try:
        model.model_validate({name: nonsense})
        errors = []
    except ValidationError as error:
        errors = [each for each in error.errors() if each["loc"][0] == name]
    holds_any_json = JsonValue in get_args(model.model_fields[name].annotation)
    assert len(errors) == (0 if holds_any_json else 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
@pytest.mark.parametrize("where", ["results", "tensors"])
def test_a_huge_malformed_report_is_refused_in_one_line_under_a_memory_cap(where, tmp_path):
    items = [{}] * 2_000_000
    if where == "tensors":
        call = {"function": "f", "tensors": {f"{n:x}": {} for n in range(700_000)}}
        items = [{"id": "a", "probe": "a", "dtype": "", "status": "pass", "call": call}]
    path = tmp_path / "huge.json"
    path.write_text(json.dumps({"schema_version": 1, "environment": {"torch": "2", "device": "cpu"}, "results": items}))
    capped = ["sh", "-c", 'ulimit -d 1048576; exec "$@"', "sh", sys.executable, "-m", "gradlint", "report", path]
    done = subprocess.run(capped, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "not a gradlint report" in done.stderr


@pytest.mark.parametrize("fields", [{"rank": 10**12}, {"rank": -1}, {"peers": [[0, 10**12]]}])
def test_a_rank_that_no_fleet_has_is_refused(fields):
    data = json.loads(VERSION_1.read_text())
    data["results"][0] |= fields
    with pytest.raises(InputError, match=r"results\.0\.(rank|peers)"):
        store.parse(json.dumps(data).encode(), "old.json")
