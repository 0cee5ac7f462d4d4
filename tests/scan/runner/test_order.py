from collections import Counter
from itertools import chain

import pytest

from gradlint.scan.cases import reference_key
from gradlint.scan.config.file import profile
from gradlint.scan.runner.order import breadth_first


@pytest.fixture(scope="module")
def cases():
    return profile("default").narrowed(["relu", "conv2d", "attention"], []).planned()[0]


def test_the_first_pass_has_the_plain_case_of_every_probe_target_and_dtype(cases):
    first, rest = breadth_first(cases)
    assert [batch[0].id for batch in first] == [case.id for case in cases if not case.conditions]
    assert Counter(case.id for case in chain(*first, *rest)) == Counter(case.id for case in cases)


def test_the_rest_share_each_reference_once(cases):
    keys = [set(map(reference_key, batch)) for batch in breadth_first(cases)[1]]
    assert {len(shared) for shared in keys} == {1} and len(set.union(*keys)) == len(keys)


def test_the_probes_take_turns_and_go_from_plain_to_exotic(cases):
    rest = [batch[0] for batch in breadth_first(cases)[1]]
    totals, early = (Counter(case.probe for case in part) for part in (rest, rest[: len(rest) // 4]))
    for probe, total in totals.items():
        assert early[probe] == pytest.approx(total / 4, abs=2)
        conditions = [len(case.conditions) for case in rest if case.probe == probe]
        assert conditions == sorted(conditions)


def test_cases_with_ranks_run_after_the_first_pass_and_before_the_rest(runner, case):
    results = runner.run([case(number=1), case(world=2), case()])
    assert [result.id for result in results] == [case().id, case(world=2).id, case(number=1).id]
