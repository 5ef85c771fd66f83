"""The source keeps the rules of the architecture page."""

import ast
from pathlib import Path

import paddle
from paddle import nn

import paddle_qat

SOURCE = Path(paddle_qat.__file__).parent


def nodes_outside(*packages):
    for path in sorted(SOURCE.rglob("*.py")):
        if (name := path.relative_to(SOURCE)).parts[0] not in packages:
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                yield f"{name}:{getattr(node, 'lineno', 0)}", node


def named_by(node):
    """An attribute of another object, an import, or a string as ``getattr`` takes it."""
    if isinstance(node, ast.Attribute):
        return None if getattr(node.value, "id", None) == "self" else node.attr
    return node.name if isinstance(node, ast.alias) else getattr(node, "value", None)


def uses_outside(names, *packages):
    found = ((place, named_by(node)) for place, node in nodes_outside(*packages))
    return [f"{place} {name}" for place, name in found if isinstance(name, str) and name in names]


def test_other_packages_ask_for_a_layers_ports():
    assert uses_outside({"_ports"}, "_planning", "wrappers", "_runtime") == []
    assert uses_outside({"_ports"})


def forwards_set_outside(*packages):
    return [
        place
        for place, node in nodes_outside(*packages)
        if (isinstance(node, ast.keyword) and node.arg == "forward")
        or (
            isinstance(getattr(node, "ctx", None), ast.Store)
            and named_by(getattr(node, "slice", node)) == "forward"
        )
    ]


def test_only_one_package_sets_a_forward():
    assert forwards_set_outside("_paddle") == []
    assert forwards_set_outside()


def test_paddles_private_names_stay_in_their_packages():
    layers = nn.Conv2D(1, 1, 1), nn.BatchNorm2D(1), nn.BatchNorm(1), nn.LayerNorm(1), nn.GRU(1, 1)
    owners = paddle, paddle.zeros([1]), paddle.CPUPlace(), *layers
    private = {name for x in owners for name in dir(x) if name[0] == "_" and name[1] != "_"}
    private -= {"_sub_layers", "_parameters", "_buffers", "_state_dict_impl"}
    assert uses_outside(private, "_paddle", "wrappers", "_loading", "_export", "_kernels") == []
    assert uses_outside(private)
