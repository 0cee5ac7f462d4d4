"""Chooses the default profile's cases by the planted faults that they catch, and checks that choice.

python -m benchmarks.planted_faults survey CACHE    under each torch and instruction set whose findings are to be kept
python -m benchmarks.planted_faults choose CACHE    rewrites gradlint/configs/chosen.txt
python -m benchmarks.planted_faults check CACHE     plants new faults, and compares the default with all eager cases

CACHE is a folder for measurements and verdicts. Empty it after a change to the oracle, an effect or a workload.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.planted_faults import choice, held_out, stock, survey
from gradlint.report import store
from gradlint.results import Case
from gradlint.scan.axes import EAGER
from gradlint.scan.config.file import profile
from gradlint.scan.config.model import Config


def _eager_cases() -> list[Case]:
    return Config(axes=EAGER).planned()[0]


def _print_stock_kinds(surveys: Mapping[str, survey.Survey], old: Sequence[Case], new: Sequence[Case]) -> None:
    print("| torch | stock kinds before | of those, now | lost, or with another status |\n|---|--:|--:|---|")
    for name, results in surveys.items():
        before, now = (stock.shown(results[case.id] for case in cases if case.id in results) for cases in (old, new))
        kinds, lost = {kind for kind, _ in before}, {kind for kind, _ in before - now}
        print(f"| {name} | {len(kinds)} | {len(kinds - lost)} | {', '.join(sorted(lost))} |")


def _check(args: argparse.Namespace) -> None:
    old = [result.case for result in store.load(args.against).results] if args.against else _eager_cases()
    new = profile("default").planned()[0]
    own = survey.extend(args.cache, list({case.id: case for case in (*old, *new)}.values()))
    _print_stock_kinds(survey.load_all(args.cache), old, new)
    print("\n" + held_out.compare(old, new, own, args.cache, args.seed, args.faults))


def _choose(args: argparse.Namespace) -> None:
    cases = _eager_cases()
    survey.extend(args.cache, cases)
    choice.write(cases, choice.choose(cases, survey.load_all(args.cache), args.cache, args.seconds, args.faults))


def _survey(args: argparse.Namespace) -> None:
    survey.extend(args.cache, _eager_cases())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    surveying, choosing, checking = map(commands.add_parser, ("survey", "choose", "check"))
    for command, run in (surveying, _survey), (choosing, _choose), (checking, _check):
        command.add_argument("cache", type=Path)
        command.set_defaults(run=run)
    choosing.add_argument("--seconds", type=float, default=33.0, help="the budget, in processor time")
    choosing.add_argument("--faults", type=int, default=1000, help="faults to draw for each kind and target")
    checking.add_argument("--faults", type=int, default=30, help="faults to draw for each kind and target")
    checking.add_argument("--seed", type=int, default=0, help="take a new one after any change to the choice")
    checking.add_argument("--against", type=Path, metavar="REPORT", help="compare with the cases of this scan instead")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    args.run(args)


if __name__ == "__main__":
    main()
