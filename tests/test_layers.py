import ast
import subprocess
import sys

import pytest

from tests.tools import ROOT

MAY_IMPORT = {
    "model": set(),
    "worker": set(),
    "infras": {"model", "worker"},
    "provider": {"model", "infras"},
    "components": {"model"},
    "stacks": {"model", "worker", "infras", "provider", "components"},
    "jobs": {"model", "worker", "infras", "provider", "components", "stacks"},
    "api": {"model", "worker", "infras", "provider", "components", "stacks", "jobs"},
    "cli": {"api", "model"},
}


def imported_folders(path):
    tree = ast.parse(path.read_text())
    # An annotation loads nothing.
    tree.body = [
        node for node in tree.body if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(ROOT).parts):
            yield from [node.module.partition(".")[0]] if node.module else [alias.name for alias in node.names]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            yield from (name for name in names if name.startswith("poolform"))


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    found = {
        (str(path.relative_to(ROOT)), name) for path in (ROOT / folder).rglob("*.py") for name in imported_folders(path)
    }
    assert {(path, name) for path, name in found if name not in MAY_IMPORT[folder] | {folder}} == set()


def modules_loaded_by(project, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "poolform.cli", *arguments]
    result = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


def test_quick_commands_load_nothing_heavy(project):
    from poolform.jobs.store import Store
    from poolform.model.project import load_project

    project.write(pools={"dev": {"infra": "local"}})
    Store.open(load_project(project.file, "dev"))
    heavy = {"pulumi", "ray", "grpc", "alembic"}
    assert not modules_loaded_by(project, "--help") & (heavy | {"sqlalchemy"})
    assert modules_loaded_by(project, "jobs") & (heavy | {"sqlalchemy"}) == {"sqlalchemy"}
    assert modules_loaded_by(project, "validate") & (heavy | {"sqlalchemy", "google", "runpod"}) == set()
