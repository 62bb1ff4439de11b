import time

import pytest

from rdmapy import TimedOut
from rdmapy.measure.series import Statistics, paced


def summary(microseconds):
    statistics = Statistics()
    for value in microseconds:
        statistics.add(value / 1e6)
    return statistics.microseconds


def test_p99_is_the_nearest_rank():
    assert summary(range(200, 0, -1)) == {"min": 1, "median": 100.5, "p99": 198, "max": 200}


def test_equal_times_each_count():
    assert summary([7, 7, 7, 9, 30])["median"] == 7


def test_one_time_is_every_figure_and_none_has_no_figures():
    assert set(summary([12.3]).values()) == {12.3}
    assert summary([]) is None


def raising(error):
    def ping():
        raise error

    return ping


def test_lost_and_failed_pings_are_sent_but_not_received():
    statistics = Statistics()
    statistics.measure(lambda: 0.001)
    statistics.measure(lambda: None)
    with pytest.raises(TimedOut):
        statistics.measure(raising(TimedOut()))
    assert (statistics.sent, statistics.received) == (3, 1)


def test_a_ping_that_ctrl_c_cuts_short_is_not_a_loss():
    statistics = Statistics()
    with pytest.raises(KeyboardInterrupt):
        statistics.measure(raising(KeyboardInterrupt()))
    assert statistics.sent == 0


def test_pings_are_an_interval_apart():
    began = time.monotonic()
    assert list(paced(3, 0.05)) == [0, 1, 2]
    assert time.monotonic() - began >= 0.1


def test_there_is_no_pause_before_the_first_ping_or_after_the_last():
    assert list(paced(1, 1e6)) == [0]
