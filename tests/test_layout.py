import ast
import graphlib
from collections import Counter
from pathlib import Path

import jaxmle
from jaxmle.families.names import FAMILIES, REGRESSION_FAMILIES
from jaxmle.regression.categories import CATEGORICAL
from jaxmle.results.result import Result


def test_no_files_import_each_other_in_a_circle():
    root, imports = Path(jaxmle.__file__).parent, {}
    for path in root.rglob("[a-z]*.py"):
        nodes = [
            node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        module = ".".join(["jaxmle", *path.relative_to(root).with_suffix("").parts])
        imports[module] = {node.module for node in nodes} | {
            f"{n.module}.{alias.name}" for n in nodes for alias in n.names
        }
    assert set(graphlib.TopologicalSorter(imports).static_order()) >= set(imports)


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in Path(jaxmle.__file__).parent.rglob("*.py"))
    counts = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(counts) > 100 and [name for name, count in counts.items() if count > 1] == []


def test_no_result_overrides_a_private_member():
    assert jaxmle.lmm and jaxmle.distribution  # Their results' classes load with them.
    kinds = [Result]
    for kind in kinds:
        kinds += kind.__subclasses__()
        private = {name for name in vars(kind) if name.startswith("_") and not name.endswith("__")}
        assert [name for name in private for base in kind.__mro__[1:] if name in vars(base)] == []
    assert len(set(kinds)) > 6


def asking(source):
    """The lines that compare something with a family's name or class, or look something up by one."""
    families = FAMILIES | REGRESSION_FAMILIES | CATEGORICAL
    classes = {family.__name__ for family in families.values()}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
            case ast.Dict():
                operands = node.keys
            case ast.MatchValue():
                operands = [node.value]
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass")):
                operands = node.args[1:]
            case _:
                continue
        for part in (part for operand in filter(None, operands) for part in ast.walk(operand)):
            if getattr(part, "id", None) in classes or (isinstance(part, ast.Constant) and part.value in families):
                yield node.lineno


def test_nothing_outside_the_families_asks_for_one_by_name():
    assert set(asking('a == "gamma"\nb in (GEV, c)\n{"beta": 1}.get(d)\nglm(family="gamma")')) == {1, 2, 3}
    root = Path(jaxmle.__file__).parent
    paths = {*root.rglob("*.py")} - {*root.glob("families/*.py"), root / "regression" / "categories.py"}
    paths -= {*root.glob("tracing/**/*.py")}  # JAX has an operation named "logistic".
    assert [f"{path}:{line}" for path in paths for line in asking(path.read_text(encoding="utf-8"))] == []
