"""Compares a report with an earlier one, for `--baseline` and `gradlint diff`."""
