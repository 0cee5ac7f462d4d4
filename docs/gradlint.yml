# Fails a change to the requirements if it makes a gradient wrong that was right before.
name: gradlint

on:
  pull_request:
    paths: [requirements.txt, gradlint-baseline.json, .github/workflows/gradlint.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  scan:
    runs-on: ubuntu-latest # Use a runner with the device that you train on.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install your torch, then gradlint
        env:
          GRADLINT_URL: ${{ vars.GRADLINT_URL }}
        run: |
          pip install -r requirements.txt
          pip install "git+$GRADLINT_URL"
      - name: Scan
        run: gradlint scan --baseline gradlint-baseline.json
      - name: Write the reports
        if: ${{ !cancelled() && hashFiles('.gradlint/run-*.json') != '' }}
        run: |
          gradlint report --baseline gradlint-baseline.json --format markdown >> "$GITHUB_STEP_SUMMARY"
          gradlint report --baseline gradlint-baseline.json -o gradlint-report.xml
          gradlint report -o gradlint-report.html
          gradlint report -o gradlint-report.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gradlint
          path: gradlint-report.*
