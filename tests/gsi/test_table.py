import itertools
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy.gsi.table import preferred_indexes, unknown_pkey, valid_entries


def test_both_kinds_of_empty_entry_are_skipped():
    assert valid_entries([0, 0xFFFF, 0x8000, 0x0001]) == {1: 0xFFFF, 3: 0x0001}


@pytest.mark.parametrize(
    ("table", "error"),
    [
        (None, TypeError),
        ({0: 0xFFFF}, TypeError),
        (["0xffff"], TypeError),
        ([-1], ValueError),
        ([0x10000], ValueError),
        (itertools.repeat(0), ValueError),
    ],
)
def test_what_is_no_table_is_refused(table, error):
    with pytest.raises(error, match="P_Key table"):
        valid_entries(table)


@given(st.lists(st.sampled_from([0, 0x8000, 1, 0x8001, 2, 0x8002, 0x7FFF, 0xFFFF]), max_size=12))
def test_a_partition_goes_by_its_first_full_entry_or_else_its_first(table):
    expected = {
        low: table.index(low | 0x8000 if low | 0x8000 in table else low)
        for low in {pkey & 0x7FFF for pkey in table} - {0}
    }
    assert preferred_indexes(valid_entries(table)) == expected


def test_an_unknown_pkey_crosses_processes():
    error = pickle.loads(pickle.dumps(unknown_pkey("port 1", 5, None, {2: 0x8001}, {})))
    assert (error.pkey, error.pkey_index, error.table) == (5, None, {2: 0x8001})
    assert "no queue pair for P_Key 0x0005. Its table holds: 0x8001 (index 2)" in str(error)
