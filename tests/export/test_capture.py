"""Tracing: what reaches the program, and that the live model is left alone."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from versions import after_paddle_3_0

from paddle_qat._export.capture import MARKER_ATTRIBUTE, CaptureError, Marker, capture
from paddle_qat._export.paddle.json_format import run_paddle, save_paddle
from paddle_qat._paddle.programs import live_ops

SPEC = [InputSpec([None, 4])]
PADDLE_CLASSES = (paddle.Tensor, paddle.pir.Value, paddle.autograd.PyLayer)


class Net(nn.Layer):
    def __init__(self, finish=lambda x: x):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout())
        self.finish = finish

    def forward(self, x):
        return self.finish(self.body(x).tanh())


class Decorated(Net):
    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        return self.body(x).tanh()


@paddle.jit.to_static(full_graph=True)
def static_double(x):
    return x * 2


@pytest.fixture
def assert_traces_faithfully(tmp_path):
    def check(model):
        save_paddle(capture(model, SPEC), tmp_path / "model")
        x = paddle.randn([3, 4])
        (actual,) = run_paddle(tmp_path / "model", [x.numpy()])
        model.eval()
        np.testing.assert_allclose(actual, model(x).numpy(), atol=1e-5)

    return check


def state_of(model):
    return [
        (type(layer), dict(vars(type(layer))), dict(vars(layer)), dict(layer._forward_pre_hooks))
        for layer in model.sublayers(include_self=True)
    ] + [*(dict(vars(cls)) for cls in PADDLE_CLASSES), paddle.in_dynamic_mode()]


def test_ops_know_their_innermost_layer():
    model = Net()
    model.body[0].register_forward_post_hook(lambda layer, inputs, output: output.exp())
    captured = capture(model, SPEC)
    ops = live_ops(captured.program, captured.outputs)
    layers = {op.name(): captured.layer_of(op) for op in ops}
    assert layers["pd_op.matmul"] == layers["pd_op.exp"] == "body.0"
    assert layers["pd_op.batch_norm_"] == "body.1"
    assert layers["pd_op.tanh"] == ""
    weight = model.body[0].weight
    np.testing.assert_array_equal(captured.parameters[weight.name], weight.numpy())


def test_hooks_of_the_root_and_of_sublayers_are_traced(assert_traces_faithfully):
    model = Net()
    model.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    model.register_forward_post_hook(lambda layer, inputs, output: output * 3)
    model.body[0].register_forward_pre_hook(lambda layer, inputs: inputs[0].abs())
    assert_traces_faithfully(model)


@pytest.mark.parametrize(
    "build",
    [
        lambda: paddle.jit.to_static(Net(), full_graph=True),
        lambda: paddle.jit.to_static(Net(), full_graph=False),
        Decorated,
        lambda: nn.Sequential(Decorated(), paddle.jit.to_static(Net(), full_graph=True)),
        lambda: Net(lambda x: static_double(x)),
    ],
    ids=["full graph", "bytecode", "decorated", "sublayers", "function"],
)
def test_static_models(build, assert_traces_faithfully):
    assert_traces_faithfully(build())


@pytest.mark.parametrize("is_index", [False, True])
def test_indexing_that_python_has_specialised_is_traced(is_index, assert_traces_faithfully):
    table, columns = paddle.rand([3, 4]), paddle.to_tensor([2, 0, 1, 3])

    def hook(layer, inputs, y):
        return y[:, columns] if is_index else y * table[1, None]

    # Python 3.13.0 stops noticing changes to a class after a thousand of them.
    for cls in (paddle.Tensor, paddle.pir.Value):
        for _ in range(1100):
            cls.changed = cls.ndim
        del cls.changed
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [2, 4])
        columns, eager_columns = [2, 0, 1, 3], columns
        for _ in range(30 * is_index):
            hook(None, None, x)
        columns = eager_columns
    for _ in range(30 * (not is_index)):
        hook(None, None, table)
    model = Net()
    model.register_forward_post_hook(hook)
    assert_traces_faithfully(model)


def test_a_transpose_with_too_few_axes(assert_traces_faithfully):
    assert_traces_faithfully(Net(lambda x: x.reshape([-1, 2, 1, 2]).transpose([0, 2, 1]).exp()))


def test_eager_tensors_become_constants(assert_traces_faithfully):
    codes, scale = paddle.to_tensor([-3, 1, 7, 100], "int8"), paddle.rand([4])
    order, twin = paddle.to_tensor([3, 1, 0, 2]), paddle.rand([2, 4])
    twin.name = scale.name

    def finish(x):
        return (scale * x[:, order] + codes.cast("float32") * scale) / (1 + twin.detach()[1])

    assert_traces_faithfully(Net(finish))


class StraightThroughRound(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, step=1.0):
        ctx.save_for_backward(x)
        ctx.rounded = (x / step).round()
        return ctx.rounded * step

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Rounding(nn.Layer):
    def forward(self, x):
        return StraightThroughRound.apply(x, step=0.25)


@pytest.mark.parametrize(
    "finish", [Rounding(), lambda x: StraightThroughRound.apply(x)], ids=["converted", "plain"]
)
def test_a_py_layer_is_traced_as_its_forward(finish, assert_traces_faithfully):
    captured = capture(Net(finish), SPEC)
    assert "pd_op.round" in [op.name() for op in live_ops(captured.program, captured.outputs)]
    assert_traces_faithfully(Net(finish))


def test_nested_inputs_are_named_after_forward():
    class Nested(nn.Layer):
        def forward(self, image, extras, factor, *rest):
            total = image * factor + extras["b"][0] + extras["b"][1] + rest[0]
            return {"z": total, "a": [extras["a"]]}

    def spec(size, name=None):
        return InputSpec([size, 1], name=name)

    arguments = [spec(-1), {"b": (spec(2), spec(2, "mask")), "a": spec(3)}, 2.5, spec(None)]
    captured = capture(Nested(), arguments)
    assert captured.input_names == ["image", "extras_a", "extras_b_0", "mask", "input_3"]
    assert [x.name for x in captured.inputs] == captured.input_names
    assert [x.shape[0] for x in captured.inputs] == [-1, 3, 2, 2, -1]
    assert captured.outputs[0].is_same(captured.inputs[1])
    assert arguments[0].name is None


@pytest.mark.parametrize(
    "wrap", [lambda f: f, paddle.jit.not_to_static], ids=["converted", "plain"]
)
def test_a_marker_keeps_shape_and_dtype(wrap):
    marker, eager = Marker(), paddle.to_tensor(3, "int8")

    class Marked(nn.Linear):
        def forward(self, x):
            return marker(x), marker(self.weight), marker(eager)

    Marked.forward = wrap(Marked.forward)
    captured = capture(Marked(4, 2), SPEC)
    assert [(x.shape, x.dtype) for x in captured.outputs] == [
        ([-1, 4], paddle.float32),
        ([4, 2], paddle.float32),
        ([], paddle.int8),
    ]
    keys = {x.get_defining_op().str_attr(MARKER_ATTRIBUTE) for x in captured.outputs}
    assert keys == {marker.key} != {Marker().key}
    assert marker(eager) is eager


def test_the_model_is_untouched_and_trains_on():
    model = Net()
    before = state_of(model)
    capture(model, SPEC)
    assert state_of(model) == before
    model(paddle.randn([3, 4])).sum().backward()
    assert model.body[0].weight.grad is not None


def test_a_failure_names_the_error_and_leaves_the_model_untouched():
    model = nn.Sequential(("head", Net(lambda x: {}["missing"])))
    before = state_of(model)
    with pytest.raises(CaptureError, match=r"(?s)'head'.*KeyError.*missing.*Hint"):
        capture(model, SPEC)
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("model", "spec", "error", "message"),
    [
        (Net(), None, TypeError, "must be a list"),
        (Net(), [3], ValueError, "no InputSpec"),
        (Net(), [InputSpec([1], name="x")] * 2, ValueError, "must differ"),
        pytest.param(
            Net(),
            [InputSpec([None, 5])],
            CaptureError,
            "'body.0'",
            marks=after_paddle_3_0("traces a product of any shapes"),
        ),
        (Net(lambda x: (x, "label")), SPEC, CaptureError, "returned str"),
    ],
)
def test_bad_input(model, spec, error, message):
    with pytest.raises(error, match=message):
        capture(model, spec)


def test_the_paddle_format_does_not_import_onnx():
    code = "import sys, paddle_qat._export.paddle.json_format; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
