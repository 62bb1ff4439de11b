"""The rules of the source that neither ruff nor import-linter can check."""

import ast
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
