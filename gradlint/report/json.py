"""`python -m gradlint.report.json` prints the JSON Schema of a saved report."""

import json

from gradlint.report.display import Report


def schema() -> str:
    body = Report.model_json_schema()
    body["required"].insert(0, "schema_version")
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **body}, indent=1) + "\n"


if __name__ == "__main__":
    print(schema(), end="")
