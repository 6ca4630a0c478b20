"""The comparison of a client with Python forgives near ties, and nothing else."""

import pytest

from tests.clients.common import assert_same_decisions

TEXT = "😀 to NYC today"
CITY = {"text": "NYC", "label": "city", "start": 6, "end": 9, "score": 0.5, "value": "New York"}
DAY = {"text": "today", "label": "date", "start": 10, "end": 15, "score": 0.99, "value": "today"}
PARSE = {
    "label": "fly",
    "score": 0.51,
    "scores": {"fly": 0.51, "stay": 0.49},
    "familiarity": 0.06,
    "accepted": True,
    "entities": [CITY, DAY],
}


def compare(changes, times=1):
    cases = [{"texts": [TEXT], "threshold": 0.05, "expected": PARSE}] * 200
    parses = [PARSE | changes] * times + [PARSE] * (200 - times)
    assert_same_decisions([{"result": parse} for parse in parses], cases)


@pytest.mark.parametrize(
    "changes",
    [
        {"label": "stay", "scores": {"fly": 0.49, "stay": 0.51}},
        {"accepted": False, "familiarity": 0.04},
        {"entities": [DAY]},
    ],
)
def test_a_near_tie_may_go_the_other_way_but_rarely(changes):
    compare(changes, times=2)
    with pytest.raises(AssertionError):
        compare(changes, times=3)


@pytest.mark.parametrize(
    "changes",
    [
        {"label": "stay"},
        {"accepted": False},
        {"entities": [CITY]},
        {"entities": [CITY | {"start": 5, "end": 8}, DAY]},
        {"entities": [CITY | {"value": "NYC"}, DAY]},
    ],
)
def test_one_other_difference_fails(changes):
    with pytest.raises(AssertionError):
        compare(changes)
