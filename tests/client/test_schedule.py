import itertools
import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from baton_client.schedule import Pace, Schedule, should_call

percents = st.integers(0, 99)
risks = st.lists(st.floats(0, 1), min_size=1, max_size=120)


def calls(schedule, risks):
    pace, called = Pace(), []
    for index, risk in enumerate(risks):
        call = should_call(schedule, pace, risk)
        called += [index] * call
        pace = pace.after(called=call)
    return called


def test_known_patterns():
    assert calls(Schedule(local_fraction=0.8), [1] * 16) == [0, 5, 10, 15]
    assert calls(Schedule(local_fraction=0.5), [1] * 6) == [0, 2, 4]
    assert calls(Schedule(mode="remote", local_fraction=0.8), [0] * 3) == [0, 1, 2]
    for mode in ("fixed", "risk"):
        assert calls(Schedule(mode=mode, local_fraction=1), [1] * 50) == [0]


def test_risk_brings_a_call_forward_and_the_gap_guard_is_exact():
    schedule = Schedule(mode="risk", local_fraction=0.8)
    assert calls(schedule, [0, 0, 0, 0.6] + [0] * 8) == [0, 3, 9]  # floats would make that gap 7
    assert calls(schedule, [0, 0, 0, 0.59] + [0] * 8) == [0, 5, 10]


@given(percents, risks)
def test_a_fixed_schedule_spreads_its_share_evenly(percent, risks):
    share = 1 - Fraction(percent, 100)
    called = calls(Schedule(local_fraction=percent / 100), risks)
    assert len(called) == math.ceil(len(risks) * share)
    assert {b - a for a, b in itertools.pairwise(called)} <= {math.floor(1 / share), math.ceil(1 / share)}


@given(percents, risks)
def test_a_risk_schedule_keeps_its_budget_and_its_longest_gap(percent, risks):
    share = 1 - Fraction(percent, 100)
    called = calls(Schedule(mode="risk", local_fraction=percent / 100), risks)
    assert called[0] == 0
    assert len(risks) * share <= len(called) <= math.ceil(len(risks) * share + Fraction(1, 4))
    assert max(b - a for a, b in itertools.pairwise([*called, len(risks)])) <= math.ceil(Fraction(6, 5) / share)


@given(percents, st.integers(1, 120))
def test_with_no_risk_the_risk_schedule_is_the_fixed_one(percent, count):
    fixed, risk = (calls(Schedule(mode=mode, local_fraction=percent / 100), [0] * count) for mode in ("fixed", "risk"))
    assert risk == fixed
