import ast
from collections import Counter
from pathlib import Path

import jaxkint as jk

PACKAGE = Path(jk.__file__).parent
FILES = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
FROM_THE_TOP = [
    "plot",
    "theory",
    "posterior",
    "integrals",
    "weights",
    "sums",
    "bandwidth",
    "inputs",
    "results",
]


def statements(path, kind):
    return [node for node in ast.parse(path.read_text("utf-8")).body if isinstance(node, kind)]


def test_no_two_files_or_classes_share_a_name():
    classes = [node.name for path in FILES for node in statements(path, ast.ClassDef)]
    counts = Counter([path.name for path in FILES] + classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_imports_point_down():
    def depth(part):
        return FROM_THE_TOP.index(part) if part in FROM_THE_TOP else len(FROM_THE_TOP)

    upwards = [
        (path.name, node.module)
        for path in FILES
        for node in statements(path, ast.ImportFrom)
        if node.module.startswith("jaxkint.")
        and depth(node.module.split(".")[1]) < depth(path.relative_to(PACKAGE).parts[0])
    ]
    assert upwards == []
