import pytest

from gradlint.report.display import Report
from gradlint.results import Comparison, Environment, Result

# Rich markup, HTML, Markdown, XML, a terminal escape, a NUL and a line break.
HOSTILE = "[bold]x[/] </script><img src=x onerror=alert(1)> *a* `b` [l](u) | ]]> &amp; \x1b[2J \x00 \n# é"


def _result(probe="embedding", status="pass", dtype="float32", conditions=(), excess=None, tensor=None, **fields):
    excess = {"pass": 1.0, "warn": 20.0}.get(status, 400.0) if excess is None else excess
    figures = {"name": "weight", "ratio": 1.0, "error": excess * 1e-3, "excess": excess} | (tensor or {})
    target = fields.pop("target", "torch")
    defaults = {
        "id": f"{probe}/{target}/{dtype}/{','.join(conditions) or 'rows=1'}",
        "cause": {"warn": "low-precision sum", "fail": "low-precision sum", "error": "crashed"}.get(status),
        "gradients": () if status in ("skip", "error") else (Comparison(status=status, **figures),),
    }
    return Result(probe=probe, target=target, dtype=dtype, status=status, conditions=conditions, **defaults | fields)


def _report(*results, partial=False, **environment):
    environment = Environment(**{"torch": "2.14.1", "device": "cpu", "threads": 2} | environment)
    return Report(environment=environment, results=results, partial=partial)


@pytest.fixture
def result():
    return _result


@pytest.fixture
def report():
    return _report


@pytest.fixture
def mixed():
    """One result of each status."""
    return _report(
        _result("linear"),
        _result("embedding", "fail", "bfloat16", ("rows=4096",), message="it stalls.", params={"rows": 4096}),
        _result("embedding", "warn", "float16", ("rows=64",), params={"rows": 64}),
        _result("conv", "error", message="The worker crashed."),
        _result("roi_align", "skip", target="torchvision", message="torchvision is not installed."),
    )


@pytest.fixture
def hostile():
    """Users' text in every field that can hold it."""
    texts = dict.fromkeys(("id", "message", "note", "op", "module", "source", "cause", "host"), HOSTILE)
    finding = _result("run", "fail", conditions=(HOSTILE,), tensor={"name": HOSTILE}, rank=0, **texts)
    skip = _result(HOSTILE, "skip", message=HOSTILE)
    return _report(finding, skip, torch=HOSTILE, device_name=HOSTILE, libraries={HOSTILE: HOSTILE})
