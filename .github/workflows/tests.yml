name: tests

on:
  workflow_dispatch:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2022]
    runs-on: ${{ matrix.os }}
    # Only Linux forks its workers. Elsewhere each imports torch afresh, so the tests take several times as long.
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      # The tests read files and pipes in Python's default encoding.
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test,lint]"
      - if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy
      - run: python -m pytest -rs

      # Some hosted Macs report MPS as available and then cannot allocate on it, so only an op can tell.
      - id: mps
        if: runner.os == 'macOS' && !cancelled()
        run: |
          if python -c "import torch; torch.ones(1, device='mps').add(1).item()"; then
            echo "works=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::MPS does not work on this runner, so nothing was run on it."
          fi
      - if: steps.mps.outputs.works && !cancelled()
        run: gradlint selftest --device mps
      # Stock torch has findings, so this step fails only if the scan cannot run. Its report is kept for reading.
      - if: steps.mps.outputs.works && !cancelled()
        run: gradlint scan --device mps --axes none --fail-on never --json > mps.json && gradlint report mps.json
      - if: steps.mps.outputs.works && !cancelled()
        uses: actions/upload-artifact@v4
        with:
          name: mps-scan
          path: mps.json
