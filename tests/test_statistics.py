import collections
import random

import pytest

from rdmapy._base.statistics import Histogram

PERCENTS = (0, 50, 90, 99, 99.9, 100)


def spread(count):
    generator = random.Random(1)
    return [int(generator.lognormvariate(11, 2)) for _ in range(count)]


def histogram_of(values):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    return histogram


def figures(histogram):
    exact = (histogram.count, histogram.total, histogram.smallest, histogram.largest)
    return exact, [histogram.percentile(percent) for percent in PERCENTS]


def test_percentiles_are_within_one_percent_and_the_rest_is_exact():
    values = spread(10_000)
    exact, percentiles = figures(histogram_of(values))
    assert exact == (10_000, sum(values), min(values), max(values))
    ordered = sorted(values)
    wanted = [ordered[rank - 1] for rank in (1, 5000, 9000, 9900, 9990, 10_000)]
    assert percentiles == pytest.approx(wanted, rel=0.01)


def test_a_value_counts_as_often_as_it_is_said_to():
    histogram = histogram_of([3, 4])
    histogram.add(100, 2)
    assert (histogram.total, histogram.median(), histogram.percentile(50)) == (207, 52, 4)


@pytest.mark.parametrize("added", [0, 400, 1000])
def test_merging_cut_values_is_the_same_as_adding_them(added):
    values = spread(1000)
    histogram, rest = histogram_of(values[:added]), values[added:]
    shifts = [max(value.bit_length() - 7, 0) for value in rest]
    cut = collections.Counter(v >> shift << shift for v, shift in zip(rest, shifts, strict=True))
    histogram.merge(
        cut, total=sum(rest), smallest=min(rest, default=0), largest=max(rest, default=0)
    )
    assert figures(histogram) == figures(histogram_of(values))


def test_each_doubling_adds_at_most_64_buckets():
    assert len(histogram_of(range(1 << 14, 1 << 16))._buckets) == 128


def test_an_empty_one_has_zero_for_every_figure():
    assert figures(Histogram()) == ((0, 0, 0, 0), [0] * len(PERCENTS))
