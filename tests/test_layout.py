import ast
import graphlib
from pathlib import Path

import jaxmle


def test_no_files_import_each_other_in_a_circle():
    root, imports = Path(jaxmle.__file__).parent, {}
    for path in root.rglob("[a-z]*.py"):
        nodes = [
            node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        own = ".".join(["jaxmle", *path.relative_to(root).with_suffix("").parts])
        imports[own] = {node.module for node in nodes} | {
            f"{n.module}.{alias.name}" for n in nodes for alias in n.names
        }
    assert set(graphlib.TopologicalSorter(imports).static_order()) >= set(imports)
