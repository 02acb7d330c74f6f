"""The docs' examples run, their commands parse, and their links lead somewhere."""

import re
import shlex
import shutil

import pytest

from depthjax.cli.arguments import parse
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data/*.md"))]


def blocks(language):
    found = [(page, code) for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    return [pytest.param(code, id=f"{page.stem}-{index}") for index, (page, code) in enumerate(found)]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, runs, tmp_path, monkeypatch):
    shutil.copytree(runs("V2Depth"), tmp_path / "runs/demo")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_commands_parse():
    lines = (
        shlex.split(line, comments=True)
        for block in blocks("sh")
        for line in block.values[0].replace("\\\n", "").splitlines()
    )
    commands = [words[1:] for words in lines if words and words[0].endswith("depthjax")]
    assert {parse(words).command for words in commands} >= {"prepare", "train", "eval", "compare", "predict", "export"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
