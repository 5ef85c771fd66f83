"""Graphs shaped for ONNX Runtime's fast kernels give the same integers as before."""

import numpy as np
import onnx
import paddle
import pytest
from helpers import Net, calibrate_plainly, conv, relative_error
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from runtimes import run_file

import paddle_qat
from paddle_qat._command.other_runtime import take_rough_ranges
from paddle_qat._config.ops import SIGMOID_GRID
from paddle_qat._export import lowering
from paddle_qat._export.onnx.files import optimized_graph
from paddle_qat._export.onnx.onnx_runtime import OnnxRuntimeFormat


def both_forms(model, shape, folder, monkeypatch, bits=8, floats=()):
    """The tuned file's graph, after holding its outputs at another size against the plain one's."""
    x, spec = paddle.randn(shape), [InputSpec([None, shape[1], *[None] * len(shape[2:])], name="x")]
    paddle_qat.quantize(model.eval(), x, target="onnxruntime", weight_bits=bits)
    result = paddle_qat.export(calibrate_plainly(model, [x]), folder / "tuned.onnx", spec)
    monkeypatch.setattr(OnnxRuntimeFormat, "_tuned", lambda self, model: model)
    plain = paddle_qat.export(model, folder / "plain.onnx", spec)
    assert result.float_layers == [*floats]
    assert {*result.integer_layers, *floats} == {*plain.integer_layers, *plain.float_layers}
    x = paddle.randn([1, shape[1], *(size + 3 for size in shape[2:])])
    outputs = [run_file("onnxruntime", each.files[0], [x]) for each in (result, plain)]
    assert outputs[0].shape == outputs[1].shape and relative_error(*outputs) < 0.01
    return onnx.load(result.files[0]).graph


def groups(graph):
    return [a.i for node in graph.node for a in node.attribute if a.name == "group" and a.i > 1]


def bottleneck(self, x):
    x = F.hardswish(self.stem(x))
    y = F.relu(self.depthwise(x))
    gate = F.hardsigmoid(self.excite(F.relu(self.squeeze(F.adaptive_avg_pool2d(y, 1)))))
    return self.last(x + y * gate)


@pytest.mark.parametrize(("bits", "width"), [(8, 20), (4, 100)])
def test_a_depthwise_block_is_padded(bits, width, tmp_path, monkeypatch):
    layers = {"stem": conv(3, width), "depthwise": conv(width, width, groups=width)}
    layers |= {"squeeze": nn.Conv2D(width, 5, 1), "excite": nn.Conv2D(5, width, 1)}
    model = Net(bottleneck, last=conv(width, 6), **layers)
    graph = both_forms(model, [2, 3, 9, 9], tmp_path, monkeypatch, bits)
    assert groups(graph) == [-(-width // 16) * 16]
    assert [node.op_type for node in graph.node].count("Expand") == 1


@pytest.mark.parametrize(("size", "repeats"), [(12, 1), (7, 0)])
def test_a_gate_from_linear_layers_is_repeated_along_long_rows(size, repeats, tmp_path):
    def forward(self, x):
        y = F.relu(self.a(x))
        gate = F.sigmoid(self.gate(F.adaptive_avg_pool2d(y, 1).flatten(1)))
        return self.b(y * gate.unsqueeze([2, 3]))

    model = Net(forward, a=conv(4, 16), gate=nn.Linear(16, 16), b=conv(16))
    x = paddle.randn([2, 4, size, size + 1])
    calibrate_plainly(paddle_qat.quantize(model.eval(), x, target="onnxruntime"), [x])
    path = paddle_qat.export(model, tmp_path / "m.onnx", [x]).files[0]
    assert [node.op_type for node in onnx.load(path).graph.node].count("Expand") == repeats
    assert relative_error(run_file("onnxruntime", path, [x]), model(x)) < 0.01


@pytest.mark.parametrize(
    "reader", [lambda y: F.softmax(y, 1), lambda y: paddle.concat([y, y], 1)[:, 3:9], lambda y: y]
)
def test_channels_that_anything_else_reads_stay(reader, tmp_path, monkeypatch):
    model = Net(lambda self, x: reader(self.b(self.a(x))), a=conv(4, 6), b=conv(6, 6, groups=6))
    assert groups(both_forms(model, [2, 4, 8, 8], tmp_path, monkeypatch)) == [6]


def test_several_filters_for_a_channel_become_depthwise(tmp_path, monkeypatch):
    model = nn.Sequential(conv(4, 8), nn.ReLU(), conv(8, 48, groups=8, stride=2), conv(48))
    assert groups(both_forms(model, [2, 4, 8, 8], tmp_path, monkeypatch)) == [48]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("inputs", "outputs", "count", "merged"),
    [(64, 64, 32, [2]), (56, 56, 7, [2]), (96, 192, 24, [6]), (8, 8, 2, []), (36, 36, 12, [12])],
)
def test_narrow_groups_are_merged(inputs, outputs, count, merged, bits, tmp_path, monkeypatch):
    model = nn.Sequential(
        conv(4, inputs), nn.ReLU(), conv(inputs, outputs, groups=count), nn.ReLU(), conv(outputs)
    )
    assert groups(both_forms(model, [2, 4, 6, 7], tmp_path, monkeypatch, bits)) == merged


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("outputs", "options", "stride"),
    [
        (1, {"kernel_size": 5, "padding": 2}, 16),
        (2, {"kernel_size": (1, 3), "bias_attr": False}, 8),
        (4, {"kernel_size": 4, "padding": [1, 2, 0, 3]}, 4),
        (1, {"kernel_size": 3, "dilation": 2}, 1),
        (1, {"kernel_size": 3, "stride": 2}, 2),
        (8, {"kernel_size": 3}, 1),
    ],
)
def test_few_outputs_are_computed_for_many_pixels(
    outputs, options, stride, bits, tmp_path, monkeypatch
):
    head = nn.Conv2D(96, outputs, **options)
    model = nn.Sequential(nn.Conv2D(4, 96, 1), nn.ReLU(), head, nn.Sigmoid())
    graph = both_forms(model, [2, 4, 7, 16], tmp_path, monkeypatch, bits)
    assert max(a.ints[1] for x in graph.node for a in x.attribute if a.name == "strides") == stride
    assert (tmp_path / "tuned.onnx").stat().st_size < (
        tmp_path / "plain.onnx"
    ).stat().st_size + 15e3


def test_a_shift_between_float_convolutions_is_a_batch_norm(tmp_path):
    model = Net(lambda self, x: self.b(F.hardswish(self.a(x)) + 0.3), a=conv(4, 16), b=conv(16))
    x = paddle.randn([1, 4, 8, 8])
    path = paddle_qat.export(model, tmp_path / "m.onnx", [x]).files[0]
    ops = [node.op_type for node in onnx.load(path).graph.node]
    assert ops == ["Conv", "HardSwish", "BatchNormalization", "Conv"]
    assert relative_error(run_file("onnxruntime", path, [x]), model(x)) < 1e-5


def test_a_gate_with_one_channel_is_not_padded(tmp_path, monkeypatch):
    def forward(self, x):
        y = self.a(x)
        return self.b(y * F.sigmoid(self.gate(y)))

    both_forms(
        Net(forward, a=conv(4, 6), gate=conv(6, 1), b=conv(6)), [2, 4, 8, 8], tmp_path, monkeypatch
    )


@pytest.mark.parametrize("kind", [nn.Conv1D, nn.Conv2D])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (5, 2, 0), (4, 3, 2), (1, 8, 0)]
)
def test_one_input_channel_runs_in_float(kind, kernel, stride, padding, tmp_path, monkeypatch):
    model = nn.Sequential(kind(1, 6, kernel, stride, padding), nn.ReLU(), kind(6, 4, 1))
    shape = [2, 1, 18] if kind is nn.Conv1D else [2, 1, 11, 18]
    graph = both_forms(model, shape, tmp_path, monkeypatch, floats=["0"])
    kernels = [x for x in graph.initializer if np.prod(x.dims) >= 8 and "weight" in x.name]
    assert {x.data_type for x in kernels} == {onnx.TensorProto.INT8}


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Identity])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_float_convolution_is_pooled_before_it_is_rounded(
    activation, bits, tmp_path, monkeypatch
):
    model = nn.Sequential(nn.Conv2D(1, 128, 5), activation(), nn.MaxPool2D(3, 2, 1), conv(128))
    graph = both_forms(model, [2, 1, 9, 8], tmp_path, monkeypatch, bits, floats=["0"])
    (pool,) = (node for node in graph.node if node.op_type == "MaxPool")
    assert [node.op_type for node in graph.node if node.output[0] == pool.input[0]] == ["Conv"]


def test_no_byte_is_pooled_with_channels_first(tmp_path):
    def forward(self, x):
        y = F.relu(self.stem(x))
        return self.last(paddle.concat([F.max_pool2d(y, 3, 1, 1), self.branch(y)], 1))

    model = Net(forward, stem=conv(1, 8), branch=conv(8, 8), last=conv(16, 8))
    x, rules = paddle.randn([2, 1, 8, 8]), [paddle_qat.Rule("*", activation_bits=8)]
    calibrate_plainly(paddle_qat.quantize(model.eval(), x, target="onnxruntime", rules=rules), [x])
    graph = optimized_graph(paddle_qat.export(model, tmp_path / "m.onnx", [x]).files[0])
    (pool,) = (node for node in graph if node.op_type == "MaxPool")
    assert pool.inputs[0].producer().op_type == "Sum"  # A float copy.


def test_the_check_allows_for_ties_in_a_sigmoids_table(tmp_path, monkeypatch):
    model, x = nn.Sequential(conv(), nn.Swish(), conv()).eval(), paddle.randn([2, 4, 8, 8])
    paddle_qat.quantize(model, x, target="onnxruntime")
    model[0].output_site.repair("log_gains", np.arange(4) / 8)
    take_rough_ranges(model, x)
    # The file's grid is a little coarser, so values near a tie fall the other way.
    monkeypatch.setattr(lowering, "SIGMOID_GRID", (SIGMOID_GRID[0] * 1.002, *SIGMOID_GRID[1:]))
    assert paddle_qat.export(model, tmp_path / "m.onnx", [x]).relative_difference > 1e-3


def test_a_transposed_convolution_adds_its_own_unrounded_bias(tmp_path, monkeypatch):
    up = nn.Conv2DTranspose(8, 8, 2, 2, bias_attr=nn.initializer.Normal())
    model = nn.Sequential(conv(4, 8), up, nn.ReLU(), conv(8))
    graph = both_forms(model, [2, 4, 9, 8], tmp_path, monkeypatch, floats=["1"])
    assert [len(node.input) for node in graph.node if node.op_type == "ConvTranspose"] == [3]


@pytest.mark.parametrize(
    ("between", "gone"),
    [
        (nn.Upsample(scale_factor=(2, 3)), "Resize"),
        (nn.AvgPool2D((3, 2)), "AveragePool"),
        (nn.AvgPool2D(3, 1, 1, exclusive=False), "AveragePool"),
    ],
)
def test_slow_ops_are_replaced(between, gone, tmp_path, monkeypatch):
    model = nn.Sequential(conv(4, 16), nn.ReLU(), between, conv(16, 4))
    graph = both_forms(model, [2, 4, 9, 8], tmp_path, monkeypatch)
    assert gone not in {node.op_type for node in graph.node}


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "paddle", "tensorrt"])
def test_export_times_the_file_where_its_runtime_is_here(target, tmp_path):
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), paddle.randn([2, 4, 8, 8])
    calibrate_plainly(paddle_qat.quantize(model, x, target=target), [x])
    result = paddle_qat.export(model, tmp_path / ("m" if target == "paddle" else "m.onnx"), [x])
    assert (result.speed is None) == (target == "tensorrt") == ("times float" not in str(result))
    assert [file for file in tmp_path.iterdir() if file not in result.files] == []


def test_the_float_that_a_file_is_timed_against_has_no_ops_for_gains(tmp_path, monkeypatch):
    timed = []

    def speed_over(self, float_path, feeds):
        timed.extend(node.op_type for node in onnx.load(float_path).graph.node)

    monkeypatch.setattr(OnnxRuntimeFormat, "_speed_over", speed_over)
    model, x = nn.Sequential(conv(), nn.Hardswish(), conv()).eval(), paddle.randn([2, 4, 8, 8])
    model[0].weight.set_value(model[0].weight * paddle.logspace(-2, 1, 4).reshape([4, 1, 1, 1]))
    model[2].weight.set_value(model[2].weight / paddle.logspace(-2, 1, 4).reshape([4, 1, 1]))
    expected = paddle_qat.calibrate(paddle_qat.quantize(model, x, target="onnxruntime"), [x])(x)
    assert paddle_qat.export(model, tmp_path / "m.onnx", [x]).equalised_sites
    assert timed == ["Conv", "HardSwish", "Conv"]
    np.testing.assert_array_equal(model(x), expected)


def test_a_slow_file_names_its_ops(tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_qat._export.onnx.speed.speed_up", lambda *runs: 0.5)
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), paddle.randn([2, 4, 64, 64])
    rules = [paddle_qat.Rule("*", activation_bits=8)]
    calibrate_plainly(paddle_qat.quantize(model, x, target="onnxruntime", rules=rules), [x])
    result = paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert "QLinearConv" in result.slowest_ops and np.sum([*result.slowest_ops.values()]) <= 1
    assert "0.50 times float" in str(result) and "no faster" in str(result)


def test_masked_attention_multiplies_no_denormals(tmp_path):
    mask = paddle.triu(paddle.full([6, 6], -100.0), 1)
    model, x = Net(lambda m, x: F.softmax(x + mask) @ paddle.eye(6)), paddle.randn([2, 6, 6])
    paddle_qat.export(model, tmp_path / "m.onnx", [x])
    found = run_file("onnxruntime", tmp_path / "m.onnx", [x])
    assert found.min() >= np.finfo(np.float32).tiny
    assert np.allclose(found, model(x), 1e-5, 1e-19)
