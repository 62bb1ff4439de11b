"""The rules of the source that neither ruff nor import-linter can check."""

import ast
import dis
import inspect
import re

from tests.support.processes import ROOT

SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "rdmapy").rglob("*.py"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_only_two_folders_and_no_files_have_private_names():
    names = {name for path in SOURCES for name in path.with_suffix("").parts}
    assert set(filter(is_private, names)) == {"_base", "_native"}


def test_no_module_imports_a_private_name_of_another():
    found = {
        f"{path}: {alias.name}"
        for path in SOURCES
        for node in ast.walk(ast.parse((ROOT / path).read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if is_private(alias.name)
    }
    assert found == set()


def test_only_core_of_is_excused_from_the_rule_on_private_members():
    excused = [str(path) for path in SOURCES if "noqa: SLF" in (ROOT / path).read_text()]
    assert excused == ["rdmapy/_base/core.py"]


def test_only_verbs_packs_a_request_or_posts_to_the_device():
    """Others post through a `WorkQueue` or a ring, with what `verbs.requests` has encoded."""
    native_posts = re.compile(r"\blib\.(\w+_post\w*)|struct (rp_request|ibv_(send_wr|recv_wr|sge))")
    users = {path.parts[1] for path in SOURCES if native_posts.search((ROOT / path).read_text())}
    assert users <= {"verbs", "_native"}


# These run on threads that get no signals, or their handlers only translate errors.
NEED_NO_CLEANUP = (
    "rdmapy/cli/doctor.py command",
    "rdmapy/cli/measuring.py serve_until_stopped",
    "rdmapy/cm/channel.py _dispatch",
    "rdmapy/cm/sockaddr.py ask",
    "rdmapy/doctor/host_checks.py check_source",
    "rdmapy/lab/kernel_host.py namespaces",
    "rdmapy/mad/capture_file.py _pcapng_packets",
    "rdmapy/nvme/target/background.py _run_slice",
    "rdmapy/nvme/target/controller_ids.py claim",
    "rdmapy/nvme/target/server.py _close",
    "rdmapy/nvme/target/server.py _open",
    "rdmapy/nvme/transport/rdma_link.py _turn",
    "rdmapy/nvme/wire/identity_file.py read_value",
)


def functions_in(code):
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from functions_in(inner)


def has_a_jump_that_its_try_misses(code):
    bytecode = dis.Bytecode(code)
    names = {instruction.offset: instruction.opname for instruction in bytecode}

    def is_guarded(offset):
        """By a `try` or `with`, and not only by what the compiler adds for itself."""
        return any(
            names[entry.target] == "PUSH_EXC_INFO" or is_guarded(entry.target)
            for entry in bytecode.exception_entries
            if entry.start <= offset < entry.end
        )

    return any(
        jump.opname == "JUMP_BACKWARD"
        and is_guarded(jump.argval)
        and not any(entry.start <= jump.offset < entry.end for entry in bytecode.exception_entries)
        for jump in bytecode
    )


def test_no_interrupt_in_a_loop_skips_the_cleanup_around_it():
    """Python 3.13 leaves a conditional jump to a loop's start outside the `try` around the loop."""
    found = {
        f"{path} {code.co_name}"
        for path in SOURCES
        for code in functions_in(compile((ROOT / path).read_text(), path, "exec"))
        if has_a_jump_that_its_try_misses(code)
    }
    assert found.difference(NEED_NO_CLEANUP) == set()
