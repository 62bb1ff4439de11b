"""What can be registered, and what keeps it in place."""

import array
import ctypes
import errno
import gc
import mmap
import os
import resource
import tempfile
import weakref

import pytest

from rdmapy import Access, ClosedError, RegistrationError, open_device
from tests.support.processes import NOBODY
from tests.support.verbs import SOON, Rig, forked, in_child


class Point(ctypes.Structure):
    _fields_ = (("Ox", ctypes.c_int32), ("Pz", ctypes.c_float))  # names, not pointer codes


class Named(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p),)


class Inheriting(Named):
    _fields_ = (("number", ctypes.c_long),)


class Packed(ctypes.Structure):
    _pack_ = 1
    _layout_ = "ms"
    _fields_ = (("tag", ctypes.c_char), ("next", ctypes.c_void_p))


class Either(ctypes.Union):
    _fields_ = (("number", ctypes.c_long), ("thing", ctypes.py_object))


def assert_written_in_place(rig, memory):
    with rig.pd.register(memory, Access.REMOTE_WRITE) as region:
        assert len(region) == memoryview(memory).nbytes
        rig.a.post_write(rig.buffer(b"12345678"), region[-8:].remote).wait(timeout=SOON)
    assert memoryview(memory).tobytes()[-8:] == b"12345678"


def test_any_plain_buffer_is_written_without_a_copy(rig):
    for memory in (
        bytearray(100),
        memoryview(bytearray(100))[3:50],
        mmap.mmap(-1, 10_000),
        array.array("d", range(5)),
        (Point * 3)(),
    ):
        assert_written_in_place(rig, memory)


def test_bytes_can_be_sent_and_read_but_not_written(rig):
    with rig.pd.register(b"constant", Access.REMOTE_READ) as region:
        received = rig.b.post_recv(rig.buffer(8))
        rig.a.post_send(region[:5])
        assert received.wait(timeout=SOON).data == b"const"
        assert rig.b.post_read(rig.buffer(3), region[5:].remote).wait(timeout=SOON).data == b"ant"
        assert region.view.readonly
    for access in (Access.LOCAL_WRITE, Access.REMOTE_WRITE, Access.REMOTE_ATOMIC):
        with pytest.raises(ValueError, match="read-only"):
            rig.pd.register(b"constant", access)


def test_numpy_arrays_are_used_in_place_unless_they_hold_objects_or_have_gaps(rig):
    import numpy

    for dtype in ("f4", "c16", [("Ox", "i4"), ("Pz", "f8")]):
        assert_written_in_place(rig, numpy.zeros((3, 4), dtype))
    for dtype in (object, [("number", "i4"), ("thing", object)]):
        with pytest.raises(TypeError, match="objects or pointers"):
            rig.pd.register(numpy.zeros(2, dtype))
    with pytest.raises(ValueError, match="not contiguous"):
        rig.pd.register(numpy.zeros((4, 4))[:, ::2])


def test_ctypes_pointers_are_refused_however_they_are_wrapped(rig):
    for memory in (
        ctypes.c_void_p(),
        ctypes.c_wchar_p(),
        ctypes.pointer(ctypes.c_int()),
        (ctypes.py_object * 2)(),
        ctypes.CFUNCTYPE(None)(),
        Named(),
        Inheriting(),
        Packed(),
        (Either * 2)(),
        memoryview((ctypes.py_object * 2)()).cast("B"),
    ):
        with pytest.raises(TypeError, match="objects or pointers"):
            rig.pd.register(memory)


def test_a_bare_address_is_registered_and_has_no_view(rig):
    memory = ctypes.create_string_buffer(8)
    with rig.pd.register_address(ctypes.addressof(memory), 8, Access.REMOTE_WRITE) as region:
        rig.a.post_write(rig.buffer(b"direct"), region.remote).wait(timeout=SOON)
        with pytest.raises(ValueError, match="no view"):
            _ = region.view
    assert memory.value == b"direct"

    with pytest.raises(RegistrationError, match=r"register 8 bytes .* not mapped"):
        rig.pd.register_address(4096, 8)


@pytest.mark.lab_only
def test_soft_roce_refuses_a_dma_buf(rig):
    with (
        tempfile.TemporaryFile() as file,
        pytest.raises(RegistrationError, match="cannot register a dma-buf") as caught,
    ):
        rig.pd.register_dmabuf(file.fileno(), 4096, Access.REMOTE_READ)
    assert caught.value.size == 4096


@pytest.mark.lab_only
def test_a_failed_registration_gives_the_size_and_the_locked_memory_limit(rdma_device):
    def as_nobody(name):
        rig, memory = Rig(open_device(name)), bytearray(1 << 20)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        os.setuid(NOBODY)
        words = r"(?s)cannot register 1048576 bytes .* limit is 65536 bytes.*ulimit -l"
        with pytest.raises(RegistrationError, match=words) as caught:
            rig.pd.register(memory)
        error = caught.value
        assert (error.size, error.locked_memory_limit) == (1 << 20, 65536)
        assert error.errno == errno.ENOMEM
        memory.clear()  # the error does not hold it

    in_child(as_nobody, rdma_device.name)


def test_memory_cannot_be_resized_until_it_is_closed_and_its_work_has_finished(rig):
    memory = bytearray(8)
    region = rig.pd.register(memory)
    received = rig.b.post_recv(region)
    region.close()
    with pytest.raises(BufferError):
        memory.extend(bytes(1 << 16))

    rig.a.post_send(rig.buffer(b"in place"))
    received.wait(timeout=SOON)
    assert memory == b"in place"
    memory.clear()


def test_closing_a_queue_pair_lets_go_of_the_memory_of_its_work(rig):
    memory = mmap.mmap(-1, 4096)
    with rig.pd.register(memory) as region:
        rig.b.post_recv(region)
    with pytest.raises(BufferError):
        memory.close()
    rig.b.close()
    memory.close()


@pytest.mark.needs("receiver_not_ready")
@forked
@pytest.mark.concurrency
def test_memory_that_is_dropped_in_flight_lives_until_its_work_is_read(rig):
    source, target = mmap.mmap(-1, 1 << 18), rig.buffer(1 << 18)
    source.write(b"m" * (1 << 18))
    alive = weakref.ref(source)
    rig.a.post_send(rig.pd.register(source))  # held up: no receive yet
    del source
    gc.collect()
    assert alive() is not None

    assert rig.b.post_recv(target).wait(timeout=SOON).data == b"m" * (1 << 18)
    with pytest.warns(ResourceWarning, match="unclosed memory region"):
        assert len(rig.cq.wait(timeout=SOON)) == 1
    assert alive() is None


@forked
def test_a_view_outlives_its_buffer_and_its_device(rig):
    buffer = rig.pd.allocate(1 << 20)
    view = buffer[-4:].view
    rig.device.close()
    with pytest.raises(ClosedError):
        _ = buffer.view
    del buffer
    gc.collect()

    view[:] = b"safe"
    assert view == b"safe"
