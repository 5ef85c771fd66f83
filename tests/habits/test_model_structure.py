"""Distillation models, and heads that only training runs."""

import paddle
import pytest
from helpers import assert_close, assert_same, conv, images, no_warnings, report
from paddle import nn

import paddle_qat
from paddle_qat import load_state_dict


def student():
    return nn.Sequential(nn.Sequential(conv(), nn.ReLU()), nn.Flatten(), nn.Linear(256, 3))


class Students(nn.Layer):
    def __init__(self, prepare):
        super().__init__()
        self.members, self.prepare = nn.LayerList([student(), student()]), prepare

    def forward(self, x):
        x = self.prepare(x)
        return [member(x) for member in self.members]


@pytest.mark.parametrize(
    ("target", "prepare"), [(None, lambda x: x), (None, paddle.sin), ("onnxruntime", lambda x: x)]
)
@pytest.mark.parametrize("index", [0, 1])
def test_a_student_exports_and_loads_alone(index, prepare, target, tmp_path):
    x = images(16)
    model = paddle_qat.quantize(Students(prepare), x, target=target)
    expected, keys = paddle_qat.calibrate(model, [x]).eval()(x)[index], list(model.state_dict())
    result = paddle_qat.export(model.members[index], tmp_path / "m.onnx", [prepare(x)])
    assert not result.float_layers
    assert not result.float_sites
    assert list(model.state_dict()) == keys

    prefix = f"members.{index}."
    part = {
        k.removeprefix(prefix): v for k, v in model.state_dict().items() if k.startswith(prefix)
    }
    for load in (load_state_dict, nn.Layer.set_state_dict):
        alone = paddle_qat.quantize(student(), x, target=target).eval()
        with no_warnings():
            load(alone, part)
            assert_same(alone(prepare(x)), expected)


def test_a_checkpoint_without_the_students_own_keys_is_whole():
    x = images(16)
    model, other = (paddle_qat.quantize(Students(lambda x: x), x).eval() for _ in range(2))
    state = paddle_qat.calibrate(model, [x]).state_dict()
    state = {key: value for key, value in state.items() if ".input_site" not in key}
    with no_warnings():
        assert other.set_state_dict(state) == ([], [])
        assert load_state_dict(other, state).missing == []
    assert_same(other(x)[1], model(x)[1])

    alone = paddle_qat.quantize(student(), x).eval()
    part = {k.removeprefix("members.0."): v for k, v in state.items() if "members.0." in k}
    assert load_state_dict(alone, part).missing == []
    assert_same(alone(x), model(x)[0])


class WithAuxiliaryHead(nn.Layer):
    def __init__(self, position):
        super().__init__()
        self.stem, self.body, self.head, self.auxiliary = conv(), conv(), conv(), conv()
        self.relu, self.position = nn.ReLU(), position

    def stage(self, layer, x):
        return self.relu(layer(x))

    def main(self, x):
        features, extra = self.stage(self.stem, x), None
        if self.training and self.position == "between":
            extra = self.stage(self.auxiliary, features * 100)
        y = self.head(self.stage(self.body, features))
        if self.training and self.position == "last":
            extra = self.stage(self.auxiliary, features * 100)
        return y, extra

    def forward(self, x):
        return self.main(x)


class WithTwoWays(WithAuxiliaryHead):
    def forward(self, x):
        if self.training:
            return self.main(x)
        return self.main(x)[0], None


@pytest.mark.parametrize("kind", [WithAuxiliaryHead, WithTwoWays])
@pytest.mark.parametrize("position", ["between", "last"])
def test_a_head_that_only_training_runs_may_borrow_a_layer(position, kind):
    def ranges(position):
        paddle.seed(0)
        x = images()
        model = paddle_qat.quantize(kind(position), x)
        for _ in range(120):
            extra = model(x)[1]
        assert position is None or extra.max() > 50
        return [row["range"] for row in report(model, "sites") if row["layer"] == "relu"]

    assert_close(ranges(position), ranges(None), rtol=1e-3)


def test_such_a_head_under_to_static():
    model, x = paddle_qat.quantize(WithAuxiliaryHead("between"), images()), images()
    model(x)
    expected = paddle_qat.freeze(model)(x)[0]
    compiled = paddle.jit.to_static(model, full_graph=True, backend=None)
    assert ((compiled(x)[0] - expected).abs() < 1e-4).astype("float32").mean() > 0.95
