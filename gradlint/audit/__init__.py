"""Checks a user's own training steps.

Each part imports only from those before it: `settings`, `coverage`, `capture`, `large`, the judging, `nan`,
`dataflow`, `rules`, `trace`, `step`, `optimizer`, `hooks`, `session`, `processes`. `settings` and `script` do not
import torch, and `processes` does so only once the program has.
"""
