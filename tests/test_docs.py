"""The Python in the README, the manual and the docstrings runs, and what they name exists.

A block marked `python` is run, after the earlier blocks of its page. One marked `py` is a fragment, and is only parsed.
"""

import ast
import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")] + MANUAL
SOURCES = [
    path
    for folder in ("lightning_persample", "examples", "benchmarks", "tests")
    for path in (ROOT / folder).rglob("*.py")
]

# The tests train these pages for less long.
SHORTER = {
    "first-model.md": {"max_epochs=15": "max_epochs=3"},
    "patient-study.md": {"12_000": "2_000", "max_epochs=8": "max_epochs=2"},
    "language-model.md": {"max_steps=20": "max_steps=2", "range(100)": "range(30)"},
}


def text(path):
    return path.read_text(encoding="utf-8")


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```$", text(page), re.DOTALL | re.MULTILINE)


def links(page):
    """Each link to a file of ours, as its path and its section."""
    found = re.findall(r"""(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)""", re.sub(r"(?s)```.*?```", "", text(page)))
    return [((page.parent / target).resolve() if target else page, section) for target, section in found]


@pytest.fixture
def tiny_distilgpt2(monkeypatch):
    """A local folder of the model's name, which `from_pretrained` takes in place of a download."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    monkeypatch.setenv("CI", "true")  # Or TRL reports the trainer to the model hub.
    end, folder = "<|endoftext|>", "distilbert/distilgpt2"
    words = Tokenizer(models.WordLevel({end: 0, "?": 1, "Patient": 2, "has": 3, "Call": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end).save_pretrained(folder)
    config = GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, request):
    if "distilbert/distilgpt2" in text(page):
        request.getfixturevalue("tiny_distilgpt2")
    code = "\n".join(blocks(page))
    for old, new in SHORTER.get(page.name, {}).items():
        assert old in code
        code = code.replace(old, new)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


def test_fragments_are_python():
    assert [ast.parse(block, page.name) for page in PAGES for block in blocks(page, "py")]


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("lightning_persample/**/*.py")) if ">>> " in text(path)],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert attempted and not failed


def test_links_lead_to_files_and_headings():
    """`make docs` checks the links to generated headings."""

    def leads_somewhere(target, section):
        if not (target.exists() and section) or section.startswith("lightning_persample."):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
        return section in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    assert [(page.name, *link) for page in PAGES for link in links(page) if not leads_somewhere(*link)] == []


def test_the_readme_links_every_page_that_is_not_generated():
    written = {page for page in PAGES[1:] if "\n::: " not in text(page) and page.name != "index.md"}
    assert written - {target for target, _ in links(PAGES[0])} == set()


def test_files_that_are_named_exist():
    scripts = {name for page in MANUAL for name in re.findall(r"`([\w/]+\.py)`", text(page))}
    assert [name for name in scripts if not any(path.match(name) for path in SOURCES)] == []
    pages = {name for path in SOURCES for name in re.findall(r"\bdocs/[\w/-]+\.md", text(path))}
    assert [name for name in pages if not (ROOT / name).exists()] == []


def test_the_reference_has_every_public_name():
    package = importlib.import_module("lightning_persample")
    shown = {name for page in MANUAL for name in re.findall(r"^::: lightning_persample\.(\w+)$", text(page), re.M)}
    assert shown == {*package.__all__, "huggingface", "recipes"}
