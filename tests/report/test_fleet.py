import pytest

from gradlint.report import fleet
from gradlint.report.display import Report
from gradlint.report.formats import html, layout, markdown, table
from gradlint.results import Environment, HistoryRecord, Member, Result

ENVIRONMENT = Environment(torch="2.14.1", device="cuda:0", libraries={"driver": "580.1"}, flags={"tf32": False})


def report_of(outcomes, size=4, unfinished=(), environments=None, ranks=1):
    """`outcomes` gives each probe one letter for each rank; "-" is no result."""
    statuses = {"p": "pass", "f": "fail", "w": "warn", "e": "error", "s": "skip"}
    results = [
        Result(id=probe, probe=probe, dtype="float32", ranks=ranks, status=statuses[c], cause="scaled", rank=rank)
        for probe, letters in outcomes.items()
        for rank, c in enumerate(letters)
        if c != "-"
    ]
    members = [
        Member(
            rank=rank,
            host=f"node{rank // 2}",
            environment=(environments or {}).get(rank, ENVIRONMENT.model_copy(update={"device": f"cuda:{rank % 2}"})),
            finished=rank not in unfinished,
        )
        for rank in range(size)
    ]
    return Report(environment=ENVIRONMENT, results=results, fleet=members, partial=bool(unfinished))


def text(report):
    return " ".join(layout.text(table.lines(report)).split())


@pytest.mark.parametrize(
    ("letters", "unfinished", "shared", "odd"),
    [
        ("pppp", (), [], []),
        ("ffff", (), ["fail"], []),
        ("ppfp", (), [], [0b0100]),
        ("fffp", (), [], [0b0111]),
        ("wwfw", (), ["warn"], [0b0100]),
        ("ff--", (), [], [0b0011]),
        ("fff-", (3,), ["fail"], []),
        ("fffs", (), ["fail"], []),
        ("sess", (), [], [0b0010]),
    ],
)
def test_shared_findings_are_told_from_those_of_some_ranks(letters, unfinished, shared, odd):
    parts = fleet.split(report_of({"op": letters}, unfinished=unfinished))
    assert ([result.status for result in parts.common if result.is_finding], list(parts.odd)) == (shared, odd)
    assert ("s" in letters) == any(result.status == "skip" for result in parts.common)


@pytest.mark.parametrize("is_explained", [False, True])
def test_a_nan_that_ranks_share_is_shown_on_the_rank_that_made_it(is_explained):
    report = report_of({"op": "ffff"})
    causes = ["non-finite shared gradient"] * 4
    if is_explained:
        causes[2] = "non-finite input"
    nan = {"params": {"step": 9}, "history": HistoryRecord(steps=())}
    results = [result.model_copy(update=nan | {"cause": causes[result.rank]}) for result in report.results]
    report = report.model_copy(update={"results": results})
    parts = fleet.split(report)
    assert (len(parts.common), list(parts.odd)) == ((0, [0b0100]) if is_explained else (1, []))
    assert "points to the software" not in text(report)


def test_a_case_on_the_whole_fleet_is_not_blamed_on_rank_0():
    parts = fleet.split(report_of({"ddp": "f---"}, ranks=4))
    assert (parts.odd, [(result.status, result.rank) for result in parts.common]) == ({}, [("fail", None)])


def test_every_format_names_odd_missing_and_unlike_ranks():
    other = ENVIRONMENT.model_copy(update={"libraries": {"driver": "550.9"}})
    report = report_of({"conv": "pfp-", "norm": "fff-"}, unfinished=(3,), environments={2: other})
    for shown in text(report), markdown.render(report).replace("\\", ""), html.render(report):
        assert "Only on rank 1 (node0, cuda:1), in 1 case: conv (scaled)" in shown
        assert "Did not finish: rank 3 (node1, cuda:1)" in shown
        assert "on rank 2 (node1, cuda:0) driver is 550.9, not 580.1" in shown
        assert "norm in float32: scaled" in shown and "conv in float32" not in shown


def test_verbose_shows_a_common_case_once_and_an_odd_finding_with_its_rank():
    rows = layout.text(table.lines(report_of({"conv": "pfpp"}), verbose=1)).splitlines()
    assert [row.split()[:2] for row in rows if row.endswith("-")] == [["pass", "-"], ["fail", "rank=1"]]


def test_an_audit_finding_on_one_rank_keeps_its_module_and_line():
    report = report_of({"run": "pfpp"})
    place = {"op": "gelu", "module": "mlp.act", "source": "train.py:7", "message": "it is 3 times too large"}
    shown = text(report.model_copy(update={"results": [result.model_copy(update=place) for result in report.results]}))
    assert "Only on rank 1" in shown
    assert "module mlp.act at train.py:7 on rank 1: it is 3 times too large" in shown


def test_a_thousand_ranks_with_scattered_faults_fit_a_screen():
    outcomes = {f"op{n}": "".join("f" if rank % 37 == n else "p" for rank in range(1000)) for n in range(12)}
    unlike = {rank: ENVIRONMENT.model_copy(update={"torch": f"2.{rank}"}) for rank in range(0, 1000, 50)}
    report = report_of(outcomes, 1000, unfinished=range(1, 1000, 9), environments=unlike)
    lines = layout.text(table.lines(report)).splitlines()
    assert len(lines) <= 60 and max(map(len, lines)) <= 80
