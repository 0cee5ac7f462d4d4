"""What every reproducer has: its header, its settings, and the verdict that it ends in."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from textwrap import indent, wrap

from gradlint.call.layouts import dirty_memory
from gradlint.errors import InputError
from gradlint.report import messages, wording
from gradlint.repro import harness
from gradlint.repro.source import Listing
from gradlint.results import FINDINGS, Comparison, Environment, Result

# A fault that comes and goes gets this many chances to show, on memory that is full of NaN.
RACE_REPEATS = 20
_UNSTEADY = ("varies between runs", "garbage values", "stale state")
# No rounding is this far off.
GROSS = 0.25
_RESERVED = {"DEVICE", "SEED", "SEEDS", "draw", "call", "grad_output", "got", "expected", "main", "values"}
_RESERVED |= {"draw_earlier", "got_earlier", "inputs", "result", "seed", "run", "actual", "exact", "wrong", "rank"}
_SETTINGS = {
    "deterministic": "torch.use_deterministic_algorithms({})",
    "tf32_matmul": "torch.backends.cuda.matmul.allow_tf32 = {}",
    "tf32_conv": "torch.backends.cudnn.allow_tf32 = {}",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = {}",
}


def function(signature: str, *body: str) -> str:
    return f"def {signature}:\n" + indent("\n".join(filter(None, body)), "    ")


def table(lead: str, entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join([f"{lead} {{", *(f"    {name!r}: {source}," for name, source in entries), "}"])


class Script:
    """Its author adds draw(), got(values), expected(values) and SEEDS, the grad_outputs that got() used."""

    def __init__(self, result: Result, environment: Environment, modules: Collection[str] = ()) -> None:
        self.result, self.environment = result, environment
        self.listing = Listing(modules, _RESERVED)
        self.source = self.listing.expression
        self.functions: list[str] = []
        self.remarks: list[str] = []

    def _header(self) -> str:
        result, environment = self.result, self.environment
        verdict = f"{result.status}: {result.cause}" if result.cause else result.status
        libraries = [f"{name} {version}" for name, version in environment.libraries.items()]
        texts = [
            f"{result.id}, seed {result.seed}",
            " ".join(filter(None, (f"{verdict}.", wording.stated(result.message), messages.onset(result)))),
            messages.known(result),
            *self.remarks,
            ", ".join([*wording.environment_of(environment), *filter(None, [environment.platform]), *libraries]),
        ]
        lines = [line for text in texts for line in wrap(wording.printable(text), 110, break_long_words=False)]
        # Python reads a file's encoding from a comment in its first two lines, so those hold nobody's text.
        fixed = ["Written by `gradlint repro`. It exits with status 0 only if the results below are right.", ""]
        return "\n".join(f"# {line}".rstrip() for line in fixed + lines)

    def _settings(self) -> list[str]:
        environment = self.environment
        lines = [f"torch.set_num_threads({environment.threads})"] if environment.threads else []
        return lines + [
            _SETTINGS[name].format(bool(value))
            for name, value in environment.flags.items()
            if name in _SETTINGS and (value or "tf32" in name)
        ]

    def _limit(self, comparison: Comparison) -> str:
        # A NaN needed no budget, and may be finite garbage the next time. A limit that one row passed binds no other.
        if comparison.nan or comparison.inf or (comparison.status == "pass" and comparison.test in ("row", "zero")):
            return f"{self.source(harness.gross)}, {GROSS}"
        if comparison.test is None or comparison.limit is None:
            raise InputError(f"the report does not say what limit {comparison.name} was held to")
        # Rounded towards the verdict, so that rounding cannot change it.
        limit = float(f"{comparison.limit * (0.999 if comparison.status in FINDINGS else 1.001):.4g}")
        return f"{self.source(getattr(harness, comparison.test))}, {self.source(limit)}"

    def _checks(self, differentiated: bool) -> list[str]:
        """A finding is held to the tensors that were wrong, and a pass to all that were judged."""
        result, checks = self.result, []
        tensors = [(f"{c.name}.grad" if differentiated else c.name, c) for c in result.gradients]
        for key, comparison in [*tensors, *((c.name, c) for c in result.outputs)]:
            if comparison.status != result.status:
                continue
            if result.route == "differences" and comparison.test is None and not comparison.nan + comparison.inf:
                pair = f"*{self.source(harness.slopes)}(expected, values, {comparison.name!r}, SEEDS)"
                limit = f"{self.source(harness.relative)}, {min(comparison.error or math.inf, 0.01) / 10:.2g}"
                key = f"slopes along {comparison.name}"
            else:
                pair, limit = f"actual[{key!r}], exact[{key!r}]", self._limit(comparison)
            checks.append(f"wrong |= {self.source(harness.is_wrong)}({key!r}, {pair}, {limit})")
        return checks

    def text(self, *, differentiated: bool, repeats: int = 1, random: bool = False, before: Sequence[str] = ()) -> str:
        """`before` are statements for the start of main()."""
        result, ranked = self.result, self.result.ranks > 1
        body = ["actual = got(values)"]
        if result.cause in _UNSTEADY or any(tensor.nan for tensor in (*result.gradients, *result.outputs)):
            repeats = max(repeats, RACE_REPEATS)
            body.insert(
                0, f"{self.source(dirty_memory)}([size << n for n in range(4, 20) for size in (4, 5, 6, 7)], DEVICE)"
            )
        if checks := self._checks(differentiated):
            reference = f"{self.source(harness.with_masks_of)}(lambda: got(values), expected)" if random else "expected"
            judging = [f"exact = {reference}(values)"] * any("exact[" in check for check in checks) + checks
            body += ["if rank == 0:", *(f"    {line}" for line in judging)] if ranked else judging
        elif result.status == "error":
            body = ["got(values)", "print('It ran to the end.')"]
        else:
            raise InputError("the report has no figures for it, so a script would have nothing to check")
        if repeats > 1:
            body += [] if ranked else ["if wrong:", "    break"]
            body = [f"for _ in range({repeats}):", *(f"    {line}" for line in body)]
        start = ["print('torch', torch.__version__, 'on', DEVICE)", *self._settings(), *before]
        main = function(f"main({'rank' * ranked})", *start, "values, wrong = draw(), False", *body, "return int(wrong)")
        launch = (
            f"{self.source(harness.on_ranks)}(main, {result.ranks}, DEVICE)" if ranked else "raise SystemExit(main())"
        )
        device = self.environment.device.partition(":")[0] if ranked else self.environment.device
        settings = f"DEVICE, SEED = {device!r}, {result.seed}" + "\nSEEDS = {}" * differentiated
        parts = [f"{self._header()}\n{self.listing.text()}", settings, *self.functions, main]
        return "\n\n\n".join([*parts, f"if __name__ == '__main__':\n    {launch}"]) + "\n"
