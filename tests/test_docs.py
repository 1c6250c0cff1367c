"""The Python in the README, the docs and the docstrings runs, and the links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")] + sorted(ROOT.glob("docs/*.md"))
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("lightning_persample/**/*.py"))
    if b">>> " in path.read_bytes()
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    import torch

    failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs={"torch": torch})
    assert attempted and not failed


def test_links_lead_to_files_and_the_readme_lists_every_page():
    linked = {
        page: {page.parent / target for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))}
        for page in PAGES
    }
    assert [target for targets in linked.values() for target in targets if not target.exists()] == []
    assert set(PAGES[1:]) <= linked[PAGES[0]]


def test_links_to_sections_lead_to_headings():
    def sections(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / target if target else page, section)
        for page in PAGES
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8"))
    ]
    assert links and [(page.name, section) for page, section in links if section not in sections(page)] == []
