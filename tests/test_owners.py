"""Views that hide what lies under them."""

import ctypes
import io
import mmap

import numpy
import pytest
from numpy.lib.stride_tricks import as_strided

from rdmapy._base.checks import byte_view


def records():
    return numpy.zeros(4, [("numbers", "i8", 2), ("name", "O")])


@pytest.mark.parametrize(
    "hide",
    [
        lambda: records()[["numbers"]],
        lambda: memoryview(records()[["numbers"]]).cast("B")[16:24],
        lambda: records()[["numbers"]][0],
        lambda: numpy.frombuffer(numpy.zeros(4, object), "u1"),
        lambda: as_strided(records()["numbers"][0], (3,), (8,)),
        lambda: (ctypes.c_char * 8).from_buffer(numpy.zeros(4, object)),
        lambda: numpy.frombuffer((ctypes.py_object * 2)(), "u1"),
    ],
)
def test_pointers_are_found_under_any_view(hide):
    with pytest.raises(TypeError, match="holds Python objects or pointers"):
        byte_view("memory", hide())


def test_a_plain_field_beside_an_object_is_plain():
    table = records()
    byte_view("memory", table["numbers"][1], writable=True)[:] = b"\xff" * 16
    assert table["numbers"].tolist() == [[0, 0], [-1, -1], [0, 0], [0, 0]]


def test_an_owner_that_exports_nothing_is_no_obstacle():
    assert byte_view("memory", numpy.zeros(2, "M8[s]").view("i8")) == bytes(16)


@pytest.mark.parametrize("wrap", [lambda a: a, memoryview, lambda a: as_strided(a, (4,), (4,))])
def test_an_array_holds_the_memory_that_it_was_made_over(wrap):
    pages, growing = mmap.mmap(-1, 4096), bytearray(4096)
    for owner, move in ((pages, pages.close), (growing, growing.clear)):
        with byte_view("memory", wrap(numpy.ndarray(4, "u4", owner, 8))) as view:
            view[:] = b"x" * 16
            assert owner[:25] == bytes(8) + b"x" * 16 + bytes(1)
            with pytest.raises(BufferError):
                move()
        move()


def test_an_array_holds_the_memory_of_a_bytes_io():
    file = io.BytesIO(bytes(4096))
    with byte_view("memory", numpy.ndarray(4, "u1", file.getbuffer(), 1)) as view:
        view[:] = b"data"
        with pytest.raises(BufferError):
            file.close()
    assert file.read(6) == b"\0data\0"
    file.close()


def test_a_read_only_array_over_writable_memory_stays_read_only():
    array = numpy.ndarray(8, "u1", bytearray(8))
    array.flags.writeable = False
    assert byte_view("memory", array).readonly


def test_an_array_whose_memory_has_gone_is_refused():
    pages, growing = mmap.mmap(-1, 4096), bytearray(4096)
    arrays = [numpy.ndarray(4096, "u1", owner) for owner in (pages, growing)]
    pages.close()
    growing.clear()
    for array in arrays:
        with pytest.raises(ValueError, match="may have been closed or resized"):
            byte_view("memory", array)
