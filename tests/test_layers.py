"""Imports run one way, down the layers of docs/architecture.md."""

import ast
from pathlib import Path

import jaxfm

PACKAGE = Path(jaxfm.__file__).parent
LAYERS = [
    ["__main__"],
    ["cli"],
    ["jaxfm"],  # the public names, by which the command calls the library
    ["sklearn", "plot", "bayes"],
    ["workflow"],
    ["solvers"],
    ["io"],
    ["models", "tasks"],
    ["data"],
    ["processes"],
    ["mesh"],
    ["backend", "checks"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                top, *below = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if top == "jaxfm":
                    yield below[0] if below and below[0] in DEPTH else "jaxfm"


def test_imports_run_one_way():
    upward = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        file = path.relative_to(PACKAGE)
        own = file.parts[0].removesuffix(".py")
        assert own in DEPTH, f"{file} is in no layer"
        parts = set(imported_parts(path)) - {own}
        upward |= {(file.as_posix(), part) for part in parts if DEPTH[part] <= DEPTH[own]}
    assert not upward
