import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy import CompletionStatus, QueueFull
from rdmapy.gsi import Partition
from rdmapy.gsi.send_order import Entry, SendOrder

STATUSES = [CompletionStatus.SUCCESS, CompletionStatus.FLUSHED, CompletionStatus.LOCAL_LENGTH_ERROR]


def entry(number, reported=True):
    partition = Partition(pkey=0x8001 + number, pkey_index=number, qp_number=100 + number)
    return Entry(partition, number, reported=reported)


def take(ring):
    taken, ring.unread = ring.unread, []
    return taken


def test_every_order_of_six_completions_comes_out_in_posting_order():
    for order in itertools.permutations(range(6)):
        ring, entries, taken = SendOrder(6), [entry(number) for number in range(6)], []
        for each in entries:
            ring.add(each)
        for step, number in enumerate(order, 1):
            ring.finish(entries[number], STATUSES[number % 3])
            taken += take(ring)
            assert len(taken) == min(order[step:], default=6)
        assert [(done.context, done.pkey, done.status) for done in taken] == [
            (number, 0x8001 + number, STATUSES[number % 3]) for number in range(6)
        ]


STEPS = st.one_of(
    st.tuples(st.just("post"), st.booleans()),
    st.tuples(st.just("finish"), st.integers(0, 7)),
    st.tuples(st.sampled_from(["take", "refuse"]), st.none()),
)


@given(st.integers(1, 8), st.lists(STEPS, min_size=30, max_size=150))
def test_any_mix_of_posts_completions_and_reads_keeps_order_and_bound(capacity, steps):
    ring, posted, taken = SendOrder(capacity), [], []
    for step, argument in steps:
        in_flight = [each for each in posted if each.status is None]
        complete = posted[: in_flight[0].context] if in_flight else posted
        assert [each for each in posted if each.completed] == complete
        due = [each.context for each in complete if each.reported]
        places = len(posted) - len(complete) + len(due) - len(taken)
        if step in ("post", "refuse") and places == capacity:
            with pytest.raises(QueueFull, match=f"all {capacity} places"):
                ring.add(entry(len(posted)))
        elif step == "post":
            posted.append(entry(len(posted), argument))
            ring.add(posted[-1])
        elif step == "refuse":
            ring.add(refused := entry(len(posted)))
            ring.withdraw(refused)
        elif step == "finish" and in_flight:
            ring.finish(in_flight[argument % len(in_flight)], CompletionStatus.SUCCESS)
        elif step == "take":
            taken += [done.context for done in take(ring)]
            assert taken == due
