import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy import Path
from rdmapy.gsi import Message
from rdmapy.gsi.sorter import Sorter
from tests.support.gsi import GET, numbered, response_to


def arrival(mad):
    return Message(mad=mad, pkey=0xFFFF, pkey_index=0, source=Path(lid=1), source_qp=1)


@given(st.lists(st.integers(0, 7), max_size=30))
def test_each_request_gets_its_first_response_whatever_the_order(arrivals):
    sorter = Sorter(4)
    transactions = [sorter.begin(GET, 0x7FFF) for _ in range(8)]
    for position, number in enumerate(arrivals):
        mad = response_to(numbered(position), transaction_id=transactions[number].id)
        sorter.sort(arrival(mad))
    assert {
        number: transaction.response.mad.attribute_modifier
        for number, transaction in enumerate(transactions)
        if transaction.response
    } == {number: arrivals.index(number) for number in arrivals}
    assert sorter.counts["duplicate"] == len(arrivals) - len(set(arrivals))
    assert not sorter.stream


def test_a_transaction_id_of_the_callers_is_kept_but_not_shared():
    sorter, mad = Sorter(4), dataclasses.replace(GET, transaction_id=9)
    first = sorter.begin(mad, 0xFFFF)
    with pytest.raises(ValueError, match="0x9 is still waiting"):
        sorter.begin(mad, 0xFFFF)
    sorter.end(first)
    assert sorter.begin(mad, 0xFFFF).id == first.id == 9


def test_a_peers_request_with_our_transaction_id_is_no_response():
    sorter = Sorter(4)
    transaction = sorter.begin(GET, 0xFFFF)
    sorter.sort(arrival(dataclasses.replace(GET, transaction_id=transaction.id)))
    assert (transaction.response, len(sorter.stream)) == (None, 1)


def test_a_stream_that_nobody_reads_keeps_the_newest():
    sorter = Sorter(4)
    for number in range(10):
        sorter.sort(arrival(numbered(number)))
    assert [message.mad.attribute_modifier for message in sorter.stream] == [6, 7, 8, 9]
    assert sorter.counts["overflowed"] == 6


def test_old_transactions_are_forgotten():
    sorter, ids = Sorter(4), []
    for _ in range(5000):
        transaction = sorter.begin(GET, 0xFFFF)
        ids.append(transaction.id)
        sorter.forget_oldest()
        sorter.end(transaction)
    for number in (ids[0], ids[-1]):
        sorter.sort(arrival(response_to(GET, transaction_id=number)))
    assert sorter.counts == {"stray": 1, "late": 1}
