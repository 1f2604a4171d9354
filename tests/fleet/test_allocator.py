import random

from hypothesis import given
from hypothesis import strategies as st

from baton_fleet.allocator import RELIEVE_ABOVE, Allocator, Claim


def fleet(rng, count=40):
    fractions = (sorted(rng.choice([0, 0.5, 0.75, 0.9]) for _ in range(2)) for _ in range(count))
    return [Claim(n, rng.uniform(1, 6), *pair, rng.randrange(3), rng.random()) for n, pair in enumerate(fractions)]


def demand(claims, raised=None):
    return sum(c.decisions_per_s * (1 - (raised or {}).get(c.robot, c.local_fraction)) for c in claims)


@given(st.integers(0, 10**6), st.floats(0.3, 3))
def test_it_relieves_as_far_as_ceilings_allow_from_the_lowest_priority_and_risk_up(seed, load):
    claims, allocator = fleet(random.Random(seed)), Allocator()
    capacity = demand(claims) / load
    allocator.update(claims, demand(claims), capacity, 0)
    raised = allocator.raised
    assert load > RELIEVE_ABOVE - 1e-9 or not raised
    assert all(c.local_fraction < raised[c.robot] <= c.ceiling for c in claims if c.robot in raised)
    with_room = [c for c in claims if raised.get(c.robot, c.local_fraction) < c.ceiling]
    assert demand(claims, raised) <= RELIEVE_ABOVE * capacity + 1e-9 or not with_room
    for moved in (claim for claim in claims if claim.robot in raised):
        assert all((moved.priority, moved.risk) <= (other.priority, other.risk) for other in with_room)


@given(st.integers(0, 10**6))
def test_noise_changes_nothing_and_all_is_undone_once_the_load_has_gone(seed):
    rng, allocator = random.Random(seed), Allocator()
    claims = [claim._replace(local_fraction=0, ceiling=0.9) for claim in fleet(rng)]
    capacity = demand(claims) / 1.5
    allocator.update(claims, demand(claims), capacity, 0)
    first = allocator.raised
    for now in range(1, 60):
        noisy = [claim._replace(risk=claim.risk + rng.uniform(-0.05, 0.05)) for claim in claims]
        allocator.update(noisy, demand(claims) * rng.uniform(0.98, 1.02), capacity * rng.uniform(0.97, 1.03), now)
        assert allocator.raised == first
    for now in range(60, 65):
        allocator.update(claims[:15], demand(claims[:15]), capacity, now)
    assert not allocator.raised
