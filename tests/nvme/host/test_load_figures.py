import random

import pytest

from rdmapy.nvme.load.plan import Plan, at_random, in_order
from rdmapy.nvme.load.result import Histogram


def test_percentiles_are_within_one_percent():
    generator = random.Random(1)
    values = [int(generator.lognormvariate(11, 2)) + 1 for _ in range(10_000)]
    histogram = Histogram()
    for value in values:
        histogram.add(value, 2)
    latency, ordered = histogram.summary(), sorted(value / 1e9 for value in values)
    assert (latency.min, latency.max) == (ordered[0], ordered[-1])
    assert latency.mean == pytest.approx(sum(ordered) / len(ordered))
    assert [latency.p50, latency.p90, latency.p99, latency.p99_9] == pytest.approx(
        [ordered[rank - 1] for rank in (5000, 9000, 9900, 9990)], rel=0.01
    )


def test_no_answers_have_no_latency():
    assert Histogram().summary() is None


def test_a_sequential_load_wraps_round():
    assert list(Plan(in_order(range(8, 32, 8))).take_lbas(5)) == [8, 16, 24, 8, 16]


def test_a_random_load_reaches_every_place_and_no_other():
    starts = range(5, 85, 8)
    assert set(Plan(at_random(starts, 3)).take_lbas(500)) == set(starts)


def test_a_seed_gives_one_sequence_however_it_is_taken():
    def sequence(seed, step):
        plan = Plan(at_random(range(0, 1 << 62, 8), seed), 0.25, seed)
        parts = [(plan.take_lbas(step), plan.take_opcodes(step)) for _ in range(1500 // step)]
        return [pair for part in parts for pair in zip(*part, strict=True)]

    assert sequence(1, 1) == sequence(1, 30) != sequence(2, 30)
    assert sum(opcode == 1 for _, opcode in sequence(1, 30)) == pytest.approx(375, abs=60)


def test_the_largest_namespace_is_covered_evenly():
    plan = Plan(at_random(range(7, (1 << 64) - 1), 0))
    quarters = [plan.take_lbas(1)[0] >> 62 for _ in range(2000)]
    assert all(420 < quarters.count(quarter) < 580 for quarter in range(4))


@pytest.mark.parametrize("places", [1, 256, 1 << 40, (1 << 61) - 1])
def test_a_seed_gives_the_places_that_it_has_always_given(places):
    generator, plan = random.Random(7), Plan(at_random(range(5, 5 + 8 * places, 8), 7))
    expected = [
        5 + 8 * (generator.getrandbits(128) % (1 << 64) * places >> 64) for _ in range(1500)
    ]
    assert [plan.take_lbas(1)[0] for _ in expected] == expected
