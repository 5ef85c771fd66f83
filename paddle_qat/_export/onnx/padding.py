"""Channels padded to the widths that ONNX Runtime's fast integer convolutions take.

Its direct kernels need 4 input and 8 output channels at a time, and 16 if they are in groups. Other
widths go through a general path that takes about twice as long. The added weights are zero, so no
result changes.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from .builder import Builder
from .values import array_of, attributes_of, constant_of, is_private, operand, producer_of, shape_of

_INPUTS, _OUTPUTS, _DEPTHWISE = 4, 8, 16
_DEQUANTIZE = "DequantizeLinear"
_ON_EACH_CHANNEL = {
    *("QuantizeLinear", _DEQUANTIZE, "Clip", "Relu", "LeakyRelu", "Sigmoid", "HardSigmoid"),
    *("HardSwish", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Add", "Mul", "Sub"),
}


def pad_channels(builder: Builder, layers: dict[str, str]) -> None:
    """``layers`` has the layer of each integer weight, and gets those that replace them."""
    shapes = {node: shape for node in builder.nodes("Conv") if (shape := weight_shape(node))}
    widths = _widths(builder, shapes)
    for node, shape in shapes.items():
        outputs = widths.get(node.outputs[0], shape[0])
        inputs = (
            shape[1] if _takes_more_groups(node, shape) else widths.get(operand(node), shape[1])
        )
        is_stem = 1 < inputs < _INPUTS and outputs % _OUTPUTS == 0 and _groups(node) == 1
        is_stem = is_stem and integer_shape(node) is not None
        if is_stem:
            _widen_input(builder.at(node), node, inputs)
        if is_stem or (outputs, inputs) != shape[:2]:
            new = outputs, _INPUTS if is_stem else inputs, *shape[2:]
            _pad_weight(builder.at(node), node, shape, new, layers)


def integer_shape(conv: ir.Node) -> tuple[int, ...] | None:
    """That of the weight, if the convolution is one on integers."""
    is_rounded = [node.op_type for node in conv.outputs[0].consumers()] == ["QuantizeLinear"]
    is_integer = is_rounded and all(producer_of(x, _DEQUANTIZE) for x in conv.inputs)
    return weight_shape(conv) if is_integer else None


def weight_shape(conv: ir.Node) -> tuple[int, ...] | None:
    """If the weight is stored as integers, and any bias is stored too."""
    weight, biases = producer_of(conv.inputs[1], _DEQUANTIZE), conv.inputs[2:]
    if not weight or not all(
        producer_of(x, _DEQUANTIZE) or array_of(x) is not None for x in biases
    ):
        return None
    return tuple(filter(None, shape_of(operand(conv, 1))))


def _groups(conv: ir.Node) -> int:
    return attributes_of(conv).get("group", 1)


def _takes_more_groups(conv: ir.Node, shape: tuple[int, ...]) -> bool:
    """Whether it is padded with whole groups, as a depthwise one is."""
    return _groups(conv) > 1 and shape[0] == _groups(conv) * shape[1] and _DEPTHWISE % shape[1] == 0


def _is_scalar(value: ir.Value | None) -> bool:
    source = producer_of(value, _DEQUANTIZE)
    constant = array_of(operand(source) if source else value)
    return value is None or (constant is not None and constant.size == 1)


def channel_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose channels are the result's, if the op works at any number of them."""
    if node.op_type not in _ON_EACH_CHANNEL or len(node.outputs) > 1:
        return []
    if node.op_type == "Resize":
        scales = array_of(node.inputs[2])
        return [operand(node)] if scales is not None and scales[1] == 1 else []
    return [x for x in node.inputs if x is not None and not _is_scalar(x)]


def _widths(builder: Builder, shapes: dict[ir.Node, tuple[int, ...]]) -> dict[ir.Value, int]:
    """For the tensors of integer convolutions that only such ops and convolutions make and read."""
    links: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    forms: dict[ir.Value, set[tuple[int, int]]] = defaultdict(set)
    """The ranks and widths that convolutions give a tensor."""
    steps: dict[ir.Value, int] = defaultdict(int)
    """What integer kernels need a tensor's width to be a multiple of."""
    in_windows: set[ir.Value] = set()
    fixed = {*builder.model.graph.outputs}
    for node in builder.model.graph.all_nodes():
        shape, y = shapes.get(node), node.outputs[0]
        shared = own = channel_operands(node)
        if shape and (_groups(node) == 1 or _takes_more_groups(node, shape)):
            own = [operand(node)]
            shared = own if _groups(node) > 1 else []
            for x in (*own, y) if integer_shape(node) else ():
                steps[x] = max(steps[x], _DEPTHWISE if shared else _OUTPUTS)
            in_windows.update(own if not shared and max(shape[2:]) > 1 else ())
            forms[own[0]].add((len(shape), shape[1] * _groups(node)))
            forms[y].add((len(shape), shape[0]))
        for x in shared:
            links[x].append(y)
            links[y].append(x)
        if not _reads_only_other_sizes(node):
            fixed.update(x for x in node.inputs if x is not None and x not in own)
        fixed.update(() if own else node.outputs)
        fixed.update(y for graph in _inner_graphs(node) for y in graph.outputs)
    widths: dict[ir.Value, int] = {}
    seen: set[ir.Value] = set()
    for start in (value for value in list(forms) if value not in seen):
        group, pending = set(), [start]
        while pending:
            group.add(value := pending.pop())
            pending += [other for other in links[value] if other not in group]
        seen |= group
        found = {form for value in group for form in forms[value]}
        if len(found) == 1 and all(x.producer() and x not in fixed for x in group):
            (_, width), step = found.pop(), max(steps[x] for x in group)
            # With an odd width, a window's weights would be paired otherwise than in training.
            if step and not (width % 2 and group & in_windows):
                widths |= dict.fromkeys(group, -(-width // step) * step)
    return widths


def _reads_only_other_sizes(node: ir.Node) -> bool:
    """Whether it is a Shape, of which nothing needs the number of channels."""
    if node.op_type != "Shape" or node.attributes or node.outputs[0].is_graph_output():
        return False
    readers = node.outputs[0].consumers()
    axes = (array_of(x.inputs[1]) if x.op_type == "Gather" else None for x in readers)
    return all(each is not None and ((each == 0) | (each > 1)).all() for each in axes)


def _inner_graphs(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]


def _widen_input(builder: Builder, conv: ir.Node, channels: int) -> None:
    source = operand(conv).producer()
    assert source is not None
    order = [*range(channels), *[channels // 2] * (_INPUTS - channels)]
    wide = builder.add("Gather", operand(source), order, axis=1)
    conv.replace_input_with(0, builder.add(_DEQUANTIZE, wide, *source.inputs[1:]))


def _keep_pairs_small(levels: np.ndarray, zero: int) -> None:
    """x86 without VNNI adds the products of channels 0 and 1, and of 2 and 3, in 16 bits.

    Of three channels, training kept the middle weight's sum with one of its neighbours small. The
    fourth channel is a copy of the middle one, so that weight can go beside either.
    """
    first, middle, last = (levels[:, index].astype(int) - zero for index in range(3))
    moves = np.abs(first + middle) > np.abs(last + middle)
    levels[:, 3], levels[:, 1] = (
        np.where(moves, middle, 0) + zero,
        np.where(moves, 0, middle) + zero,
    )


def _pad_weight(
    builder: Builder,
    conv: ir.Node,
    old: tuple[int, ...],
    new: tuple[int, ...],
    layers: dict[str, str],
) -> None:
    ends = np.subtract(new, old)
    for index in range(1, len(conv.inputs)):
        if (source := operand(conv, index).producer()) is None:  # A float bias.
            bias = np.pad(constant_of(operand(conv, index)), (0, ends[0]))
            conv.replace_input_with(index, builder.store(bias, "bias"))
            continue
        levels, *grid = (operand(source, at) for at in range(len(source.inputs)))
        zero = constant_of(grid[1]).flat[0] if len(grid) > 1 else 0
        if (stored := array_of(levels)) is None:
            padded = builder.at(conv, on_top=True).add("Pad", levels, [*0 * ends, *ends], zero)
            padded.meta["shape"] = new
        else:
            longer = np.pad(stored, [(0, end) for end in ends[: stored.ndim]], constant_values=zero)
            if index == 1 and (old[1], new[1]) == (3, _INPUTS):
                _keep_pairs_small(longer, int(zero))
            is_own = is_private(levels) and is_private(source.outputs[0])
            padded = levels if is_own else builder.store(longer, "weight")
            padded.const_value = ir.tensor(longer, name=padded.name)
        if str(levels.name) in layers:
            layers[str(padded.name)] = layers[str(levels.name)]
        parts = (np.pad(y, (0, ends[0]), "edge") if (y := constant_of(x)).ndim else x for x in grid)
        weight = builder.add(_DEQUANTIZE, padded, *parts, **attributes_of(source))
        conv.replace_input_with(index, weight)
    if _takes_more_groups(conv, old):
        conv.attributes["group"] = ir.AttrInt64("group", new[0] // new[1])
