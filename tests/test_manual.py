"""The code of each page runs from top to bottom and gives the output shown, and every public name is described.

`PICTURES=docs/images pytest tests/test_manual.py -k tutorial` makes the walk-throughs' pictures again.
"""

import ast
import inspect
import os
import re
from pathlib import Path

import pytest

import jaxmle
from jaxmle import plots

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


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.rst"))
    listed = set(re.findall(r"^\.\. auto\w+:: ([\w.]+)", text, re.M))
    public = {f"{module.__name__}.{name}" for module in (jaxmle, jaxmle.families) for name in module.__all__}
    assert public - listed == set()
    assert ".. automodule:: jaxmle.plots\n   :members:\n" in text


def test_public_names_have_docstrings():
    public = [getattr(module, name) for module in (jaxmle, jaxmle.families, plots) for name in module.__all__]
    members = [
        member
        for kind in filter(inspect.isclass, public)
        for name, member in inspect.getmembers(kind, lambda m: inspect.isfunction(m) or isinstance(m, property))
        if not name.startswith("_")
    ]
    assert [each for each in public + members if not inspect.getdoc(each)] == []
