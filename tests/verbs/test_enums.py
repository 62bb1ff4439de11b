"""The numbers that Python spells out, against the C headers. The compiler does the comparing."""

import sysconfig

import pytest

from rdmapy.verbs import enums, refusals, requests, work
from tests.support.processes import ROOT, run

# For each enum: the prefix of its C names, and the members that are spelt otherwise there.
C_NAMES = {
    enums.Access: ("IBV_ACCESS_", {"NONE": None}),
    enums.SendFlags: ("IBV_SEND_", {"NONE": None, "UNSIGNALED": "SIGNALED"}),
    enums.QPType: ("IBV_QPT_", {}),
    enums.QPState: ("IBV_QPS_", {"SQ_DRAINED": "SQD", "SQ_ERROR": "SQE", "ERROR": "ERR"}),
    enums.Opcode: ("IBV_", {
        "WRITE": "WR_RDMA_WRITE", "SEND": "WR_SEND", "READ": "WR_RDMA_READ",
        "COMPARE_SWAP": "WR_ATOMIC_CMP_AND_SWP", "FETCH_ADD": "WR_ATOMIC_FETCH_AND_ADD",
        "INVALIDATE": "WR_LOCAL_INV", "BIND": "WR_BIND_MW", "RECEIVE": "WC_RECV",
    }),
    enums.CompletionStatus: ("IBV_WC_", {
        "LOCAL_LENGTH_ERROR": "LOC_LEN_ERR", "LOCAL_QP_OPERATION_ERROR": "LOC_QP_OP_ERR",
        "LOCAL_EEC_OPERATION_ERROR": "LOC_EEC_OP_ERR", "LOCAL_PROTECTION_ERROR": "LOC_PROT_ERR",
        "FLUSHED": "WR_FLUSH_ERR", "WINDOW_BIND_ERROR": "MW_BIND_ERR",
        "BAD_RESPONSE": "BAD_RESP_ERR", "LOCAL_ACCESS_ERROR": "LOC_ACCESS_ERR",
        "REMOTE_INVALID_REQUEST": "REM_INV_REQ_ERR", "REMOTE_ACCESS_ERROR": "REM_ACCESS_ERR",
        "REMOTE_OPERATION_ERROR": "REM_OP_ERR", "RETRIES_EXCEEDED": "RETRY_EXC_ERR",
        "RNR_RETRIES_EXCEEDED": "RNR_RETRY_EXC_ERR", "LOCAL_RDD_VIOLATION": "LOC_RDD_VIOL_ERR",
        "REMOTE_INVALID_RD_REQUEST": "REM_INV_RD_REQ_ERR", "REMOTE_ABORT": "REM_ABORT_ERR",
        "INVALID_EEC_NUMBER": "INV_EECN_ERR", "INVALID_EEC_STATE": "INV_EEC_STATE_ERR",
        "FATAL_ERROR": "FATAL_ERR", "RESPONSE_TIMEOUT": "RESP_TIMEOUT_ERR",
        "GENERAL_ERROR": "GENERAL_ERR",
    }),
    enums.PortState: ("IBV_PORT_", {}),
    enums.LinkLayer: ("IBV_LINK_LAYER_", {}),
    enums.GidType: ("IBV_GID_TYPE_", {"INFINIBAND": "IB"}),
    enums.DeviceEventType: ("IBV_EVENT_", {
        "CQ_ERROR": "CQ_ERR", "QP_REQUEST_ERROR": "QP_REQ_ERR", "QP_ACCESS_ERROR": "QP_ACCESS_ERR",
        "COMMUNICATION_ESTABLISHED": "COMM_EST", "PATH_MIGRATED": "PATH_MIG",
        "PATH_MIGRATION_ERROR": "PATH_MIG_ERR", "PORT_ERROR": "PORT_ERR", "SRQ_ERROR": "SRQ_ERR",
        "QP_LAST_RECEIVE_REACHED": "QP_LAST_WQE_REACHED",
    }),
    refusals._Refusal: ("RP_", {}),
}  # fmt: skip


def assert_equal_in_c(values):
    lines = [f'_Static_assert({name} == {value:d}, "{name}");' for name, value in values.items()]
    source = "\n".join(['#include "datapath.h"', *lines])
    folders = [f"-I{ROOT / 'rdmapy/_native'}", f"-I{sysconfig.get_path('include')}"]
    run(["gcc", "-fsyntax-only", "-w", *folders, "-xc", "-"], input=source, check=True)


@pytest.mark.parametrize("kind", C_NAMES, ids=lambda kind: kind.__name__)
def test_an_enum_has_the_numbers_of_the_headers(kind):
    prefix, renamed = C_NAMES[kind]
    spelt = {renamed.get(name, name): member for name, member in kind.__members__.items()}
    assert_equal_in_c({prefix + name: member for name, member in spelt.items() if name})


def test_plain_constants_have_the_numbers_of_the_headers():
    assert_equal_in_c(
        {
            "IBV_WR_RDMA_WRITE_WITH_IMM": requests.WRITE_WITH_IMMEDIATE,
            "IBV_WR_SEND_WITH_IMM": requests.SEND_WITH_IMMEDIATE,
            "IBV_WR_SEND_WITH_INV": requests.SEND_WITH_INVALIDATE,
            "sizeof(struct ibv_grh)": work.GRH_SIZE,
        }
    )


def test_a_wrong_number_would_be_noticed():
    with pytest.raises(AssertionError, match="IBV_QPT_RC"):
        assert_equal_in_c({"IBV_QPT_RC": 3})


def test_a_number_from_a_newer_driver_is_kept():
    assert enums.DeviceEventType(99) == 99
    assert enums.CompletionStatus(23).name == "UNKNOWN_23"
