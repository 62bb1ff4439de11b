"""Traits of real adapters, modelled over Soft-RoCE's real verbs."""

import os
from pathlib import Path

import pytest

from tests.adapters.modelled import CASES
from tests.support.c_peers import compile_c
from tests.support.processes import PYTHON, ROOT, run

pytestmark = [pytest.mark.lab_only, pytest.mark.needs("datagrams")]

TRAITS = compile_c(Path(__file__).with_name("traits.c"), "-shared", "-fPIC")


@pytest.fixture(scope="module")
def outcome(rdma_address):
    """One process for all, since starting it costs more than any case."""
    command = [*PYTHON, "-m", "tests.adapters.modelled", rdma_address]
    return run(command, cwd=ROOT, env={**os.environ, "LD_PRELOAD": TRAITS}, timeout=85, check=True)


@pytest.mark.parametrize("trait", CASES)
def test_modelled(outcome, trait):
    assert trait in outcome.stdout.splitlines(), outcome.stderr
