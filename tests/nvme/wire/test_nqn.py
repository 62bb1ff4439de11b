import contextlib
import functools
import resource
import uuid

import pytest

from rdmapy.errors import FormatError
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN, check_nqn, default_host_id, default_host_nqn

HOST_ID = uuid.UUID("11111111-2222-3333-4444-555555555555")
NQN = "nqn.2026-12.test:host"


@pytest.mark.parametrize(
    "nqn", ["", " a", "a\0b", "a\n", "a" * 224, "é" * 112, "\udc80"], ids=ascii
)
def test_a_name_that_cannot_be_sent_is_refused(nqn):
    with pytest.raises(ValueError, match="the subsystem"):
        check_nqn(nqn, what="the subsystem")


def test_the_qualified_form_is_demanded_only_when_strict():
    assert check_nqn("a" * 223) == "a" * 223
    assert check_nqn(DISCOVERY_NQN, strict=True) == DISCOVERY_NQN
    with pytest.raises(ValueError, match="not of the form"):
        check_nqn("testnqn", strict=True)


def test_the_configured_id_goes_with_the_configured_name_alone(tmp_path):
    (tmp_path / "hostnqn").write_text("nqn.2026-12.test:host\n")
    (tmp_path / "hostid").write_text(f"{HOST_ID}\n")
    assert default_host_nqn(tmp_path) == "nqn.2026-12.test:host"
    assert default_host_id("nqn.2026-12.test:host", tmp_path) == HOST_ID
    other = default_host_id("nqn.2026-12.test:other", tmp_path)
    assert HOST_ID != other == default_host_id("nqn.2026-12.test:other", tmp_path)


def test_a_generated_name_is_steady_and_holds_its_id(tmp_path):
    nqn = check_nqn(default_host_nqn(tmp_path), strict=True)
    assert nqn == default_host_nqn(tmp_path)
    assert nqn == f"nqn.2014-08.org.nvmexpress:uuid:{default_host_id(nqn, tmp_path)}"


def test_a_name_is_made_from_a_configured_id(tmp_path):
    (tmp_path / "hostid").write_text(str(HOST_ID))
    assert default_host_nqn(tmp_path).endswith(f":uuid:{HOST_ID}")


@pytest.mark.parametrize("name", ["hostnqn", "hostid"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xff\x00")
    with pytest.raises(FormatError, match=f"/{name}: "):
        default_host_nqn(tmp_path)


@pytest.mark.parametrize(
    "form", ["\ufeff{}\r\n", "\n\n  {}\t\n\n", "# by hand\r{}\r# end", "{0}\n{0}\n"], ids=ascii
)
def test_the_files_are_read_as_editors_save_them(tmp_path, form):
    (tmp_path / "hostnqn").write_bytes(form.format(NQN).encode())
    (tmp_path / "hostid").write_bytes(form.format(str(HOST_ID).upper()).encode())
    assert default_host_nqn(tmp_path) == NQN
    assert default_host_id(NQN, tmp_path) == HOST_ID


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (f"{NQN}\n\n{NQN}2".encode(), "line 3: line 1 has another value; keep only one"),
        (f"{NQN} {NQN}2".encode(), "line 1: .* has a space"),
        (f'\n"{NQN}"'.encode(), "line 2: .* has quotes; remove them"),
        (f"HOSTNQN={NQN}".encode(), "line 1: .* has a key"),
        (f"{NQN} # mine".encode(), "line 1: .* has a comment"),
        (NQN.encode("utf-16"), "line 1: it is not UTF-8"),
        (NQN.encode("utf-16-le"), "line 1: it has a zero byte"),
        (b"\n" * 70_000, "it has more than 65536 bytes"),
    ],
    ids=range(8),
)
def test_an_ambiguous_file_is_refused_unless_the_host_is_named(tmp_path, content, complaint):
    (tmp_path / "hostnqn").write_bytes(content)
    with pytest.raises(FormatError, match=f"/hostnqn: {complaint}"):
        default_host_nqn(tmp_path)
    assert default_host_id("other", tmp_path) == default_host_id("other", tmp_path / "missing")


def test_a_name_from_an_ambiguous_file_keeps_the_configured_id(tmp_path):
    (tmp_path / "hostnqn").write_text(f"{NQN} # mine")
    (tmp_path / "hostid").write_text(str(HOST_ID))
    assert default_host_id(NQN, tmp_path) == HOST_ID


def test_a_file_that_cannot_be_read_is_not_taken_for_a_missing_one(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for ask in default_host_nqn, functools.partial(default_host_id, NQN):
        with pytest.raises(OSError, match="open files"), contextlib.ExitStack() as stack:  # noqa: PT012
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            ask(tmp_path)
    (tmp_path / "hostnqn").mkdir()
    with pytest.raises(IsADirectoryError, match="hostnqn"):
        default_host_nqn(tmp_path)
