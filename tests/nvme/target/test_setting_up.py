"""A target that has not started needs no device."""

import os

import pytest

import rdmapy
from rdmapy import nvme


@pytest.fixture
def make():
    made = []
    yield lambda **options: made.append(nvme.Target("192.0.2.1", **options)) or made[-1]
    for target in made:
        target.close()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"port": 65536}, "port"),
        ({"subsystem": ""}, "empty"),
        ({"subsystem": "x" * 224}, "223"),
        ({"size": 513}, "multiple of 512"),
        ({"block_size": 256}, "block_size"),
        ({"block_size": 16384, "max_transfer": 8192}, "block_size"),
        ({"allowed_hosts": ["a\n"]}, "host NQN"),
        ({"inline_size": 100}, "multiple of 16"),
        ({"max_transfer": 12288}, "power of two"),
        ({"max_queue_depth": 1}, "max_queue_depth"),
        ({"history": -1}, "history"),
        ({"file": os.devnull}, "neither a regular file"),
    ],
)
def test_an_impossible_target_is_refused(make, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(**options)


def test_a_file_is_created_or_extended_but_never_truncated(make, tmp_path):
    image = tmp_path / "image"
    assert make(file=image, size=4096).namespaces[0].blocks == 8
    image.write_bytes(b"x" * 5000)
    assert make(file=image).namespaces[0].size == 4608
    assert make(file=image, size=512).namespaces[0].size == 512
    assert image.read_bytes() == b"x" * 5000
    assert make(file=image, size=8192).namespaces[0].read(0, blocks=16) == image.read_bytes()
    assert image.read_bytes() == b"x" * 5000 + bytes(3192)
    image.write_bytes(b"short")
    with pytest.raises(ValueError, match="less than a block"):
        make(file=image)


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(("lba", "blocks"), [(0, 0), (1, 2), (7, 2), (8, 8), (3, 200), (0, 256)])
def test_zeroing_reaches_exactly_its_blocks(make, tmp_path, in_file, lba, blocks):
    [namespace] = make(size=256 * 512, file=tmp_path / "image" if in_file else None).namespaces
    namespace.write(0, b"x" * namespace.size)
    namespace._core.medium.zero(lba * 512, blocks * 512)
    expected = (b"x" * lba * 512 + bytes(blocks * 512)).ljust(namespace.size, b"x")
    assert namespace.read(0, blocks=256) == expected


def test_a_huge_namespace_takes_only_the_memory_that_is_written(make):
    [namespace] = make(size=1 << 40).namespaces
    namespace.write(namespace.blocks - 1, b"x" * 512)
    assert namespace.read(namespace.blocks - 2, blocks=2) == bytes(512) + b"x" * 512


def test_a_namespace_checks_its_bounds_and_its_targets_life(make):
    target = make(size=1024)
    [namespace] = target.namespaces
    with pytest.raises(ValueError, match="end of the namespace"):
        namespace.read(1, blocks=2)
    with pytest.raises(ValueError, match="whole blocks"):
        namespace.write(0, b"x")
    target.close()
    for use in (lambda: namespace.read(0), target.add_namespace, target.on, target.start):
        with pytest.raises(rdmapy.ClosedError):
            use()


def test_a_namespace_takes_the_lowest_free_id_of_its_subsystem(make):
    target = make()
    target.add_subsystem("other")
    first, second = target.namespaces[0], target.add_namespace()
    target.remove_namespace(first)
    with pytest.raises(ValueError, match="no such namespace"):
        target.remove_namespace(first)
    with pytest.raises(ValueError, match="no subsystem"):
        target.add_namespace(subsystem="missing")
    third, fourth = target.add_namespace(), target.add_namespace(subsystem="other")
    assert [namespace.nsid for namespace in (second, third, fourth)] == [2, 1, 1]
    assert third.uuid != first.uuid == make().namespaces[0].uuid


@pytest.mark.concurrency
def test_a_target_that_is_dropped_unclosed_warns():
    with pytest.warns(ResourceWarning, match="NVMe target"):
        nvme.Target("192.0.2.1")
