"""Models that do more than one trace in eval mode shows. Quantizing only ever adds rounding."""

import copy
import warnings

import onnxruntime
import paddle
import pytest
from helpers import Net, assert_state, batch_norm, conv, images, relative_error, state_of
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import paddle_qat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pair(model, batches, **options):
    """The float model and a calibrated copy."""
    quantized = paddle_qat.quantize(copy.deepcopy(model.eval()), batches[0], target="onnxruntime")
    return model, paddle_qat.calibrate(quantized, batches, **options)


def block(function):
    return Net(function, a=conv(), b=conv(), c=nn.Conv2D(4, 4, 1), last=conv())


def from_file(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]


def test_a_factor_that_comes_from_integer_inputs_is_no_constant(tmp_path):
    def forward(self, step):
        gain = 1 + step.astype("float32").unsqueeze(1) / 3
        return self.out(F.relu(self.inner(self.table(step)) * gain))

    model = Net(forward, table=nn.Embedding(10, 8), inner=nn.Linear(8, 8), out=nn.Linear(8, 4))
    model, quantized = pair(model, [paddle.to_tensor([step]) for step in range(10)])
    paddle_qat.export(quantized, tmp_path / "m.onnx", [InputSpec([None], "int64")])
    steps = paddle.arange(10)
    assert relative_error(quantized(steps), model(steps)) < 0.05
    assert relative_error(from_file(tmp_path / "m.onnx", steps), quantized(steps)) < 0.02


@pytest.mark.parametrize("gate", [F.sigmoid, F.hardswish, F.hardsigmoid, F.relu6])
@pytest.mark.parametrize("reader", ["training", "detached", "attribute"])
def test_a_gates_input_is_whole_for_other_readers(gate, reader):
    def forward(self, x):
        before = self.a(x)
        self.__dict__["kept"] = before.detach() if reader == "detached" else before
        y = self.b(gate(before))
        return y + before if self.training and reader == "training" else y

    x = images() * 15
    model, quantized = pair(block(forward), [x])
    if reader == "training":
        assert relative_error(quantized.train()(x), model.train()(x)) < 0.05
    else:
        quantized(x), model(x)
        assert relative_error(quantized.kept, model.kept) < 0.05


def parallel(self, x):
    x = F.relu(self.a(x))
    return self.last(F.relu(self.b(x) * getattr(self, "share", 1.0) + self.c(x)))


EDITS = {
    "scale": lambda model: setattr(model, "share", 0.2),
    "replaced": lambda model: setattr(model, "c", nn.Identity()),
    "hooked": lambda model: model.c.register_forward_post_hook(lambda _, x, y: y.abs() * 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_parallel_branches_follow_an_edit(edit, tmp_path):
    x = images()
    model, quantized = pair(block(parallel), [x])
    EDITS[edit](model), EDITS[edit](quantized)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        paddle_qat.calibrate(quantized, [x])
    assert said and relative_error(quantized(x), model(x)) < 0.06
    paddle_qat.export(quantized, tmp_path / "m.onnx", [x])
    assert relative_error(from_file(tmp_path / "m.onnx", x), model(x)) < 0.06


def test_evening_out_channels_leaves_them_right_for_another_method():
    model = block(lambda self, x: self.b(F.relu(self.a(x))))
    model.a.weight.set_value(model.a.weight * paddle.logspace(0, -2, 4).reshape([4, 1, 1, 1]))
    x = images()
    model, quantized = pair(model, [x], adapt_weights=True)
    with paddle_qat.disabled(quantized):
        assert relative_error(quantized.a(x)[:, -1], model.a(x)[:, -1]) < 0.05


def test_a_shared_layer_gives_one_answer_outside_forward():
    x = images()
    model, quantized = pair(block(lambda self, x: self.a(x * 0.1) * self.a(x.abs() * 5)), [x])
    assert max(relative_error(quantized.a(x * 5), model.a(x * 5)) for _ in range(3)) < 0.05


def test_reestimating_batch_norm_keeps_the_folds(tmp_path):
    x = images()
    _, quantized = pair(nn.Sequential(conv(), batch_norm(), nn.ReLU(), conv()), [x])
    paddle_qat.reestimate_batch_norm(quantized, [x])
    assert paddle_qat.export(quantized, tmp_path / "m.onnx", [x]).integer_layers == ["0", "3"]


@pytest.mark.parametrize("load", [paddle_qat.load_state_dict, nn.Layer.set_state_dict])
def test_a_checkpoint_follows_two_lines_that_were_swapped(load):
    def forward(self, x):
        x = F.relu(self.a(x))
        loud, quiet = self.b(x) * 40, F.sigmoid(self.c(x))
        return self.last((loud + x) * (quiet + x))

    def swapped(self, x):
        x = F.relu(self.a(x))
        loud, quiet = self.b(x) * 40, F.sigmoid(self.c(x))
        second = quiet + x
        return self.last((loud + x) * second)

    x = images()
    _, quantized = pair(block(forward), [x])
    edited = paddle_qat.quantize(block(swapped), x, target="onnxruntime").eval()
    load(edited, quantized.state_dict())
    assert relative_error(edited(x), quantized(x)) < 0.01


def test_a_model_that_keeps_state_between_calls_is_refused(tmp_path):
    def forward(self, x):
        y = self.a(x + self.memory)
        self.memory = x.detach()
        return y

    model, x = Net(forward, a=conv()), images(1)
    model.register_buffer("memory", paddle.zeros(x.shape))
    with pytest.raises(Exception, match="memory"):
        paddle_qat.export(pair(model, [x])[1], tmp_path / "m.onnx", [x])
    assert not list(tmp_path.iterdir())


def test_freeze_and_disabled_reach_a_compiled_program():
    x = images()
    model = nn.Sequential(conv(), nn.ReLU(), conv())
    expected = model(x)
    compiled = paddle.jit.to_static(paddle_qat.quantize(model), full_graph=True)
    assert relative_error(compiled(x), expected) > 1e-3
    with paddle_qat.disabled(model):
        assert relative_error(compiled(x), expected) < 1e-6
    paddle_qat.freeze(model)
    before = state_of(model)
    compiled(x * 4)
    assert_state(model, before)
