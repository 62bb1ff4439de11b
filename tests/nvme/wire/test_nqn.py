import uuid

import pytest

from rdmapy.errors import FormatError
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN, check_nqn, default_host_id, default_host_nqn

HOST_ID = uuid.UUID("11111111-2222-3333-4444-555555555555")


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
