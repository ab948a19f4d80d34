"""The manual and the examples stay true to the code."""

import re

import pytest

from poolform.api.checking import validate
from tests.tools import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*/*.yaml")) if "apiVersion:" not in path.read_text()]
SPECS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    if re.search(r"^name:", block, re.MULTILINE) and re.search(r"^(pools|run):", block, re.MULTILINE)
]


def check(path, monkeypatch):
    for variable in re.findall(r"\$\{(\w+)\}", path.read_text()):
        monkeypatch.setenv(variable, "postgresql://localhost/jobs" if "DB" in variable else "acme-ml")
    assert validate(path, "dev").startswith("a valid")


@pytest.mark.parametrize("block", SPECS)
def test_a_whole_file_in_the_manual_is_valid(block, tmp_path, monkeypatch):
    (tmp_path / "file.yaml").write_text(block)
    check(tmp_path / "file.yaml", monkeypatch)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_example_is_valid(path, monkeypatch):
    check(path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
