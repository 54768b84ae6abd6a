"""Only the layers themselves, the file formats and the converters' rules may know a layer's type by its name."""

import ast
from pathlib import Path

import pytest

import netrun
from netrun.layer_types import LayerType

PACKAGE = Path(netrun.__file__).parent
ALLOWED = "layer_types/", "formats/", "convert/rules/", "convert/from_onnx/"
ALLOWED += ("convert/targets/onnx_precision.py",)  # its names are those of ONNX's operators
NAMES = {name for name, kind in LayerType.types.items() if kind.__module__.startswith("netrun.")}
TEXT_METHODS = "startswith", "endswith", "find", "lower", "upper"


def texts(node, constants):
    """The strings that an expression is, or is a collection of. A module's constants are looked through."""
    if isinstance(node, ast.Name) and node.id in constants:
        return texts(constants[node.id], {})
    if isinstance(node, ast.Constant):
        return {node.value} if isinstance(node.value, str) else set()
    items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [])
    return {text for item in items for text in texts(item, constants)}


def is_type(node):
    return isinstance(node, ast.Attribute) and node.attr in ("type", "type_name")


def compares_names(node, constants):
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        words = {text for side in sides for text in texts(side, constants)}
        typed = any(map(is_type, sides))
        by_class = typed and any(getattr(side, "attr", "") == "__name__" for side in sides)
        in_part = typed and any(
            word and word in name for word in words for name in NAMES if word[:1].isupper() or is_type(sides[-1])
        )
        return bool(words & NAMES) or by_class or in_part
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return is_type(node.func.value) and node.func.attr in TEXT_METHODS
    if isinstance(node, ast.MatchValue):
        return bool(texts(node.value, constants) & NAMES)
    if isinstance(node, ast.Dict | ast.Set | ast.List | ast.Tuple):
        words = texts(node, {})
        return len(words & NAMES) > max(1, len(words) / 2) or (
            isinstance(node, ast.Dict | ast.Set) and bool(words) and words <= NAMES
        )
    return False


def offences(source):
    """The numbers of the lines that tell layers apart by name."""
    tree = ast.parse(source)
    assigned = [node for node in tree.body if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)]
    constants = {node.targets[0].id: node.value for node in assigned if node.targets[0].id != "__all__"}
    exports = {node.value for node in assigned if node.targets[0].id == "__all__"}
    return sorted({node.lineno for node in ast.walk(tree) if node not in exports and compares_names(node, constants)})


def test_no_other_code_compares_type_names():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
    found = [
        f"{name}:{line}"
        for name, path in paths.items()
        if not name.startswith(ALLOWED)
        for line in offences(path.read_text(encoding="utf-8"))
    ]
    assert not found, "ask the layer for a fact instead; see LayerType:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        'spec.type == "Input"',
        'kind != "Pooling"',
        'layer.type in ("Data", "ImageData")',
        'KINDS = ["RBM"]\nlayer.type not in KINDS',
        '"onvolution" in spec.type',
        'spec.type.endswith("Loss")',
        "spec.type == Photo.__name__",
        '{"Crop": 1}.get(kind)',
        'pair = "Softmax", "SoftmaxWithLoss"',
        'match kind:\n case "ReLU": pass',
    ],
)
def test_each_way_of_comparing_is_found(source):
    assert offences(source)


@pytest.mark.parametrize(
    "source",
    ['filler.type == "constant"', "one.type == other.type", 'LayerParameter(type="Input")', 'f"a {x.type} layer"'],
)
def test_other_uses_of_a_type_are_allowed(source):
    assert not offences(source)
