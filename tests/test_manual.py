"""The manual's code runs, its links lead somewhere, and every example is run by some test."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from evtc.tools.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TESTED_ELSEWHERE = {"adam", "huggingface", "lora", "moe"}


def blocks(page, language):
    """Each one's text, and the number of lines above it."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(match[1], text.count("\n", 0, match.start(1))) for match in found]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    program = ""
    for code, above in blocks(page, "python"):  # each on its line of the page, for a traceback's sake
        program += "\n" * (above - program.count("\n")) + code
    (tmp_path / f"{page.stem}_page.py").write_text(program, encoding="utf-8")
    runpy.run_path(str(tmp_path / f"{page.stem}_page.py"), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|(?<!\[)`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_the_commands_page_is_true(capsys):
    page = ROOT / "docs" / "command.md"
    for line in blocks(page, "sh")[0][0].splitlines():
        assert main([*shlex.split(line)[1:], "--show", "tree"]) == 0
    capsys.readouterr()
    line, printed = blocks(page, "console")[0][0].split("\n", 1)
    assert main(shlex.split(line)[2:]) == 0
    assert re.sub(r"line \d+", "", capsys.readouterr().out) == re.sub(r"line \d+", "", printed)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.stem)
def test_an_example_is_run_here_or_by_its_own_test(example, monkeypatch):
    if example.stem in TESTED_ELSEWHERE:
        uses = rf'from examples import .*\b{example.stem}\b|"examples" / "{example.name}"'
        assert any(re.search(uses, test.read_text(encoding="utf-8")) for test in ROOT.glob("tests/**/test_*.py"))
    else:
        monkeypatch.setattr(sys, "argv", [str(example)])
        runpy.run_path(str(example), run_name="__main__")
