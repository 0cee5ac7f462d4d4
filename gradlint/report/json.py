"""A report as strict JSON, and back. `python -m gradlint.report.json` prints the schema."""

from __future__ import annotations

import json

from pydantic import ValidationError
from pydantic_core import from_json

from gradlint.errors import InputError
from gradlint.results import Report

VERSION: int = Report.model_fields["schema_version"].default


def render(report: Report) -> str:
    return report.model_dump_json(indent=1) + "\n"


def schema() -> str:
    body = Report.model_json_schema()
    body["required"].insert(0, "schema_version")
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **body}, indent=1) + "\n"


def parse(content: bytes, name: str) -> Report:
    try:
        # A shell's `>` on Windows writes UTF-16, which json.detect_encoding knows.
        data = from_json(content.decode(json.detect_encoding(content)), allow_inf_nan=False)
    except ValueError as error:
        cut_short = content.strip() and str(error).startswith("EOF")
        problem = "the report is truncated" if cut_short else "not a gradlint report: it is not JSON"
        raise InputError(f"{name}: {problem} ({error})") from None
    version = data.get("schema_version") if isinstance(data, dict) else None
    if type(version) is not int:
        raise InputError(f"{name}: not a gradlint report: it has no schema_version number")
    if version > VERSION:
        raise InputError(f"{name}: its schema_version is {version}, newer than {VERSION}; upgrade gradlint to read it")
    try:
        return Report.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{name}: not a gradlint report: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


if __name__ == "__main__":
    print(schema(), end="")
