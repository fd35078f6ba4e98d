"""Sphinx's settings. The source is the repository's root, so one set of links serves the repository and the site."""

project = html_title = "jaxmle"
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

# The docstrings mark code with single backticks, and describe in words the types that matter to a user.
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_numpy_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False  # so that arguments which share a description stay together
toc_object_entries_show_parents = "hide"


def give_no_type(app, what, name, member, options, lines):
    """Keep a property's first sentence whole. Napoleon would take all that precedes a colon for its type."""
    if what == "property" and lines:
        lines[0] = ": " + lines[0]


def setup(app):
    app.connect("autodoc-process-docstring", give_no_type, priority=0)
