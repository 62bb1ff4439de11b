import pytest

from rdmapy.errors import FormatError
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.status import Status
from tests.nvme.wire import captured


def test_a_completion_from_linux_is_understood():
    assert Completion.unpack(captured.READ_COMPLETION) == Completion(
        sq_head=4, queue_id=1, command_id=15
    )


@pytest.mark.parametrize(
    ("word", "fields"),
    [
        (0x0001, {"phase": True}),
        (0x4182 << 1, {"status": Status(0x182), "do_not_retry": True}),
        (0x600B << 1, {"status": Status(0x00B), "do_not_retry": True, "more": True}),
        (0x1FFF << 1, {"status": Status(0x7FF), "retry_delay": 3}),
    ],
)
def test_the_status_is_kept_apart_from_the_bits_around_it(word, fields):
    data = bytes(14) + word.to_bytes(2, "little")
    assert Completion.unpack(data) == Completion(**fields)
    assert Completion(**fields).pack() == data


def test_a_short_completion_is_refused():
    with pytest.raises(FormatError, match="needs 16 bytes, but got 15"):
        Completion.unpack(bytes(15))
