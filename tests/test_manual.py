"""The code of each page runs from top to bottom and gives the output shown, and every link leads somewhere.

`PICTURES=docs/images pytest tests/test_manual.py -k tutorial` makes the walk-throughs' pictures again.
"""

import ast
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\s+```text\n(.*?)```)?", re.S)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")


def run_cell(code, names):
    """As a notebook does: a last expression is shown."""
    *body, last = ast.parse(code).body
    exec(compile(ast.Module(body + [last] * (not isinstance(last, ast.Expr)), []), "<page>", "exec"), names)
    if isinstance(last, ast.Expr) and (value := eval(ast.unparse(last), names)) is not None:
        print(value)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda page: page.stem
)
def test_code(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(os.environ.get("PICTURES", tmp_path))
    names = {}
    for code, shown in BLOCK.findall(page.read_text(encoding="utf-8")):
        run_cell(code, names)
        printed = capsys.readouterr().out
        if shown:
            assert NUMBER.sub("", printed).split() == NUMBER.sub("", shown).split()
            ours, theirs = (list(map(float, NUMBER.findall(text))) for text in (printed, shown))
            assert ours == pytest.approx(theirs, rel=2e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_page_and_example_is_listed():
    contents, examples = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("index.rst", "examples.md"))
    assert [page.stem for page in PAGES[1:] if f"\n   {page.stem}\n" not in contents] == []
    assert [path.name for path in ROOT.glob("examples/*.py") if f"(../examples/{path.name})" not in examples] == []
