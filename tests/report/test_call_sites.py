"""A baseline of an audit still applies once lines and batch sizes have moved."""

import pytest

from gradlint.report.baseline.compare import compare


@pytest.fixture
def call(result):
    def call(status, line, shapes="64x32", module=None, op="layer_norm", file="train.py", **fields):
        source = f"{file}:{line}"
        where = {"id": f"run/{op}/float32/{module or source}/{shapes}", "module": module, "source": source}
        return result("run", status, op=op, target="", params={"shapes": shapes}, **where, **fields)

    return call


@pytest.fixture
def changed(report):
    def changed(old, new):
        changes = compare(report(*old), report(*new))
        return [change.kind for change in changes.changes] + ["skipped"] * len(changes.newly_skipped)

    return changed


def test_moved_lines_folders_and_batches_are_no_change(call, changed):
    old = [call("fail", 9, file="/ci/1/train.py"), call("pass", 10, file="/ci/1/train.py")]
    assert changed(old, [call("fail", 10, "60x32"), call("fail", 10, "7x32"), call("pass", 11, "60x32")]) == []


def test_a_line_that_took_the_number_of_another_is_not_held_to_it(call, changed):
    assert changed([call("pass", 9), call("fail", 10)], [call("pass", 8), call("fail", 9)]) == []


def test_an_added_call_does_not_turn_a_known_finding_into_a_new_one(call, changed):
    old = [call("fail", 9), call("pass", 12)]
    assert "worse" not in changed(old, [call("pass", 9), call("fail", 10), call("pass", 13)])


@pytest.mark.parametrize(
    ("first", "second", "kinds"),
    [
        ({"status": "fail", "excess": 4000.0}, {"status": "pass"}, ["worse"]),
        ({"status": "fail"}, {"status": "fail"}, ["worse"]),
        ({"status": "pass"}, {"status": "pass"}, ["fixed"]),
        ({"status": "fail"}, {"status": "skip", "unjudged": True}, ["skipped"]),
    ],
)
def test_real_changes_show_through_the_move(call, changed, first, second, kinds):
    new = [call(line=19, shapes="60x32", **first), call(line=20, shapes="60x32", **second)]
    assert changed([call("fail", 9), call("pass", 10)], new) == kinds


def test_identical_layers_stand_for_each_other_and_other_ops_do_not(call, changed):
    old = [call("fail", 9, module="blocks.0.norm")]
    assert changed(old, [call("fail", 9, module="blocks.5.norm")]) == []
    assert changed(old, [*old, call("fail", 9, module="blocks.0.norm", op="softmax")]) == ["new"]


def test_only_a_call_that_newly_leaves_a_gradient_unjudged_is_a_gap(call, changed):
    old = [call("pass", 9), call("skip", 10, op="Closed", unjudged=True)]
    moved = [call("pass", 11), call("skip", 11, "7x32"), call("skip", 12, op="Closed", unjudged=True)]
    assert changed(old, moved) == []
    assert changed(old, [*moved, call("skip", 13, op="Another", unjudged=True)]) == ["skipped"]


def test_no_baseline_accepts_a_lost_process(call, changed):
    results = [call("pass", 9), call("skip", 0, op="subprocess", unjudged=True, cause="crashed")]
    assert changed(results, results) == ["skipped"]
