import rdmapy
from tests.support import public_api


def test_nothing_that_was_released_has_changed_or_gone():
    now = set(public_api.pinned().splitlines())
    assert [line for line in public_api.PINNED.read_text().splitlines() if line not in now] == []


def test_nothing_is_public_by_accident():
    released = set(public_api.PINNED.read_text().splitlines())
    added = [line for line in public_api.pinned().splitlines() if line not in released]
    assert added == [], "make these private, or run tools/reference to release them"


def test_the_reference_is_current():
    assert public_api.REFERENCE.read_text() == public_api.reference(), "run tools/reference"


def test_the_lazy_names_are_the_exported_ones():
    assert sorted(name for names in rdmapy._MODULES.values() for name in names) == sorted(
        rdmapy.__all__
    )
