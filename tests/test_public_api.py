from tests.support import public_api


def test_the_reference_is_current():
    """So a name that becomes public, by accident too, shows in the change to docs/api.md."""
    assert public_api.REFERENCE.read_text() == public_api.reference(), "run tools/reference"
