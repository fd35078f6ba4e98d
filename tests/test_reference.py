"""The reference lists every public name, and each docstring in it explains every argument."""

import inspect
import pkgutil
import pydoc
import re
from functools import cached_property
from pathlib import Path

import pytest

import jaxmle
from jaxmle import families, plots

TEXT = "".join(page.read_text(encoding="utf-8") for page in Path(__file__).parents[1].glob("docs/reference/*.rst"))
ENTRY = re.compile(r"^\.\. auto(?:function|class|exception):: ([\w.]+)(\(\))?(\n   :members:.*)?", re.M)


def with_subclasses(kind):
    """A result is often an instance of a subclass, whose overrides are what `help` shows."""
    found = [each for child in kind.__subclasses__() for each in with_subclasses(child)]
    return [kind, *(each for each in found if each.__module__.startswith("jaxmle."))]


def documented():
    """Each object that the reference shows, by name, and whether it shows its arguments."""
    for module in ("jaxmle.models.separate.fits", "jaxmle.storage.loading"):  # these define subclasses of results
        pkgutil.resolve_name(module)
    for name in plots.__all__:
        yield f"plots.{name}", getattr(plots, name), True
    for path, hides_arguments, members in ENTRY.findall(TEXT):
        found = pkgutil.resolve_name(path)
        yield path, found, not hides_arguments
        names = re.findall(r"\w+", members)[1:] or [name for name in vars(found) if members and name[0] != "_"]
        if found in (jaxmle.Fit, jaxmle.Fits):
            names = [name for name in dir(found) if name[0] != "_"]
        for kind in with_subclasses(found) if names else ():
            for name in names:
                member = getattr(kind, name)
                if inspect.isroutine(member) or isinstance(member, property | cached_property):
                    yield f"{kind.__name__}.{name}", member, callable(member)


def test_the_reference_has_every_public_name():
    listed = {path for path, *_ in ENTRY.findall(TEXT)} | {"jaxmle.families"}
    public = {f"{module.__name__}.{name}" for module in (jaxmle, families) for name in module.__all__}
    assert public - listed == set()
    assert ".. automodule:: jaxmle.plots\n   :members:\n" in TEXT


def test_every_docstring_opens_with_a_sentence():
    openings = {name: (inspect.getdoc(found) or "").split("\n")[0] for name, found, _ in documented()}
    assert len(openings) > 200
    assert [name for name, line in openings.items() if not re.fullmatch(r"[A-Z].* .* .*\.", line)] == []


def test_every_argument_is_explained():
    """An argument has an entry under `Args` or `Attributes`, or a sentence names it in back-ticks."""
    unexplained = []
    for name, found, shows_arguments in documented():
        text = inspect.getdoc(found) or ""
        entries = " ".join(re.findall(r"^    ([\w, ]+):", text, re.M))
        explained = {"self", *re.findall(r"\w+", entries), *re.findall(r"`(\w+)`", text)}
        arguments = inspect.signature(found).parameters if shows_arguments else ()
        unexplained += [f"{name}({argument})" for argument in arguments if argument not in explained]
    assert unexplained == []


@pytest.mark.parametrize("name", ["lmm", "table", "families", "plots"])
def test_help_finds_a_name_that_is_imported_on_first_use(name):
    assert inspect.getdoc(getattr(jaxmle, name)).split("\n")[0] in pydoc.render_doc(f"jaxmle.{name}")


def test_methods_that_pass_their_options_on_show_the_options():
    table = {"y": [1.0, 2, 4, 3, 2, 5, 7, 6], "arm": list("aabbaabb"), "site": list("ccccdddd")}
    model = jaxmle.lmm("y ~ arm", table)
    one, many = model.fit(), model.fit_many(by="site")
    pairs = [(getattr(one, name), getattr(many, name)) for name in ("means", "slopes", "derive")]
    for single, stacked in [*pairs, (one.means("arm").pairs, many.means("arm").pairs)]:
        assert inspect.signature(stacked) == inspect.signature(single)
        assert inspect.getdoc(stacked) == inspect.getdoc(single)
    assert many.means("arm").pairs()["estimate"].tolist() == pytest.approx([-2, -3])
