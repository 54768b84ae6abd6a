"""The package stays easy to find one's way in."""

import ast
from collections import Counter
from pathlib import Path

import netrun

PACKAGE = Path(netrun.__file__).parent
MOST_MODULES = 16
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    """The modules that one names, even inside a function or for its annotations."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(name if name in TREES else node.module for name in inner)
    return found & TREES.keys()


def test_no_folder_is_a_heap():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py") if path.stem != "__init__")
    assert {folder.name: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_no_two_modules_import_each_other():
    graph = {name: imports(tree) for name, tree in TREES.items()}
    assert [(name, other) for name in graph for other in graph[name] if name < other and name in graph[other]] == []


def test_every_module_says_what_it_is_for():
    """In words: a command's name alone does not."""
    firsts = {name: (ast.get_docstring(tree) or "").partition("\n")[0] for name, tree in TREES.items()}
    assert [name for name, first in firsts.items() if len(" ".join(first.split("`")[::2]).split()) < 2] == []
