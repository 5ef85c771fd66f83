"""The form of the converted graph, and what the converter refuses."""

import numpy as np
import onnx
import onnx_ir
import paddle
import paddle.nn.functional as F
import pytest
from onnx_parity import Apply, assert_same, cases, check, op_types, randomize, run_onnx, to_onnx
from paddle import nn
from paddle.static import InputSpec

from paddle_qat._export.capture import Marker, capture
from paddle_qat._export.onnx import UnsupportedOpsError, convert

IMAGE = [None, 4, 6, 6]


def mark_parameters(layer):
    markers = {name: Marker() for name in ("weight", "bias")}

    def shadow(layer, inputs):
        vars(layer).update({name: mark(getattr(layer, name)) for name, mark in markers.items()})

    def unshadow(layer, inputs, output):
        for name in markers:
            del vars(layer)[name]

    layer.register_forward_pre_hook(shadow)
    layer.register_forward_post_hook(unshadow)
    return [marker.key for marker in markers.values()]


def key_of(node):
    assert (node.op_type, node.domain) == ("Marker", "paddle_qat")
    return onnx.helper.get_node_attr_value(node, "key").decode()


def without_markers(model):
    for node in model.graph.node:
        if node.op_type == "Marker":
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
    return model


@cases(
    {
        "linear": (nn.Linear(4, 3), [4], ["Gemm"]),
        "conv1d": (nn.Conv1D(4, 3, 3), [4, 6], ["Conv"]),
        "conv2d": (nn.Conv2D(4, 3, 3), [4, 6, 6], ["Conv"]),
        "conv3d": (nn.Conv3D(4, 1, 3), [4, 3, 3, 3], ["Conv"]),
        "transposed": (nn.Conv2DTranspose(4, 3, 3), [4, 6, 6], ["ConvTranspose"]),
        "transposed 1d": (nn.Conv1DTranspose(4, 3, 3), [4, 6], ["ConvTranspose"]),
        "nhwc": (
            nn.Conv2D(4, 3, 3, data_format="NHWC"),
            [6, 6, 4],
            ["Transpose", "Conv", "Transpose"],
        ),
    }
)
def test_marked_weight_and_bias_go_straight_into_the_product(case):
    layer, shape, expected = case
    keys = mark_parameters(randomize(layer))
    model = to_onnx(nn.Sequential(("body", layer)), [None, *shape])
    assert [op for op in op_types(model) if op != "Marker"] == expected
    producers = {node.output[0]: node for node in model.graph.node}
    (product,) = (node for node in model.graph.node if len(node.input) == 3)
    assert [key_of(producers[name]) for name in product.input[1:]] == keys
    assert {node.name.partition("/")[0] for node in model.graph.node} == {"body"}
    onnx.checker.check_model(without_markers(model), full_check=True)
    x = paddle.randn([2, *shape])
    assert_same(run_onnx(model, [x.numpy()]), layer(x))


@cases(
    {
        "linear on a sequence": (nn.Linear(6, 3), ["MatMul", "Add"]),
        "relu6": (nn.ReLU6(), ["Clip"]),
        "clip": (lambda x: x.clip(-1, 1), ["Clip"]),
        "adaptive pool": (nn.AdaptiveAvgPool2D(1), ["GlobalAveragePool"]),
        "mean": (lambda x: x.mean([-1, -2], keepdim=True), ["GlobalAveragePool"]),
        "flatten": (nn.Flatten(), ["Reshape"]),
        "own batch size": (lambda x: x.reshape([paddle.shape(x)[0], -1]), ["Reshape"]),
        "another batch size": (
            lambda x: x.exp().reshape([paddle.shape(x)[0], 144]),
            ["Exp", "Reshape"],
        ),
        "no-ops": (lambda x: F.dropout(x, training=False).cast("float32").exp(), ["Exp"]),
        "padding": (nn.Pad2D(1), ["Pad"]),
        "upsampling": (nn.Upsample(scale_factor=2), ["Resize"]),
    }
)
def test_graph_is_no_more_than(case):
    function, expected = case
    assert op_types(to_onnx(function, IMAGE)) == expected


def test_a_convolution_that_is_read_twice_runs_once():
    conv, bias = nn.Conv2D(4, 3, 3, bias_attr=False), paddle.randn([3])

    def branch(x):
        y = conv(x)
        return y + bias.reshape([1, 3, 1, 1]), y

    assert op_types(check(branch, [2, 4, 6, 6])).count("Conv") == 1


def test_each_live_marker_call_is_one_node():
    marker, dead, eager = Marker(), Marker(), paddle.to_tensor(2.0)

    def function(x):
        dead(x)
        return marker(marker(x)) * marker(eager), marker(x.argmax())

    model = to_onnx(function, IMAGE)
    assert [key_of(n) for n in model.graph.node if n.op_type == "Marker"] == [marker.key] * 4
    x = paddle.randn([2, 4, 6, 6])
    assert_same(run_onnx(without_markers(model), [x.numpy()]), function(x))


def test_dead_code_leaves_no_trace_and_is_not_refused():
    unused = nn.Linear(6, 6)
    model = to_onnx(lambda x: (paddle.lgamma(unused(x)), x.exp())[1], IMAGE)
    assert op_types(model) == ["Exp"]
    assert not model.graph.initializer


def test_inputs_and_outputs_are_typed_and_distinct():
    weight = paddle.ones([2])

    def function(x, ids, unused):
        y = x.exp()
        return y, y, ids, weight

    specs = [InputSpec([None, 3], name="x"), InputSpec([2, None], "int32"), InputSpec([1])]
    model = onnx_ir.to_proto(convert(capture(Apply(function), specs)))
    onnx.checker.check_model(model, full_check=True)
    assert [onnx.helper.printable_value_info(x) for x in model.graph.input] == [
        "%x[FLOAT, x_dim0x3]",
        "%input_1[INT32, 2xinput_1_dim1]",
        "%input_2[FLOAT, 1]",
    ]
    assert [x.name for x in model.graph.output] == [f"output_{index}" for index in range(4)]
    assert len({node.name for node in model.graph.node}) == len(model.graph.node)
    feeds = [np.ones((5, 3), "float32"), np.ones((2, 4), "int32"), np.ones(1, "float32")]
    assert_same(run_onnx(model, feeds), function(*map(paddle.to_tensor, feeds)))


def test_unsupported_ops_are_listed_at_once_with_their_layers():
    model = nn.Sequential(
        ("first", Apply(paddle.lgamma)),
        ("noisy", Apply(lambda x: F.dropout(x, training=True))),
        ("parts", Apply(lambda x: paddle.concat(x.split(2, 1)).digamma())),
        ("last", Apply(paddle.lgamma)),
    )
    with pytest.raises(
        UnsupportedOpsError, match=r"lgamma: no converter \(in first, last\)"
    ) as info:
        to_onnx(model, IMAGE)
    assert {op: layers for (op, _), layers in info.value.problems.items()} == {
        "lgamma": ["first", "last"],
        "dropout": ["noisy"],
        "digamma": ["parts"],
    }


@cases(
    {
        "pooling indices": (nn.AdaptiveMaxPool2D(1, return_mask=True), "result number 1"),
        "empty window": (nn.MaxPool2D(1, 2, ceil_mode=True), "wholly in the padding"),
        "batch statistics": (nn.BatchNorm2D(4, use_global_stats=False), "each batch"),
        "bicubic to one": (nn.Upsample([1, 3], mode="bicubic"), "size of 1"),
        "transposed same": (nn.Conv2DTranspose(4, 2, 3, 2, "SAME"), "dynamic size"),
        "squeeze": (lambda x: x.squeeze(), "name the axes"),
        "bfloat16": (lambda x: x.cast("bfloat16"), "dtype bfloat16"),
        "refused list": (lambda x: x.split(2, x.argmax())[0], "must be constant"),
    }
)
def test_refusal(case):
    function, reason = case
    with pytest.raises(UnsupportedOpsError, match=reason):
        to_onnx(function, [None, 4, None, None])


def test_an_unknown_attribute_is_refused():
    captured = capture(nn.ReLU(), [InputSpec(IMAGE)])
    captured.outputs[0].get_defining_op().set_bool_attr("leaky", True)
    with pytest.raises(UnsupportedOpsError, match=r"relu: .*leaky"):
        convert(captured)
