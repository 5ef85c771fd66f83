"""Ordinary models that were once refused, and what is said when one still is."""

import numpy as np
import paddle
import pytest
from helpers import Net, assert_state, conv, images, no_warnings, relative_error, state_of
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from runtimes import run_file

import paddle_qat
from paddle_qat import export
from paddle_qat._export import forecast
from paddle_qat._export.paddle import translator

IMAGES = InputSpec([None, 4, 8, 8], name="x")


def calibrated(model, batches, target="onnxruntime"):
    paddle_qat.quantize(model, batches[0], target=target)
    return paddle_qat.calibrate(model, batches).eval()


class Refiner(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.step, self.out = conv(), conv(), conv()

    def forward(self, x, ids):
        state, turn = self.stem(x), paddle.zeros([], "int64")
        while turn < ids:
            change = F.relu(self.step(state))
            state, turn = state * 1.5 + change, turn + 1
        return self.out(state)


class CountedRefiner(Refiner):
    def forward(self, x, ids):
        state = self.stem(x)
        for _ in range(ids):
            state = state + self.step(
                state,
            )
        return self.out(state)


@pytest.mark.filterwarnings("ignore:This pass took", "ignore:Layer 'step'")
@pytest.mark.parametrize(("kind", "turns"), [(Refiner, 1), (Refiner, 3), (CountedRefiner, 10)])
def test_each_turn_of_a_loop_on_a_tensor_has_its_own_ranges(kind, turns, tmp_path):
    model = kind()
    model.step.weight.set_value(model.step.weight / 4)
    calibrated(model, [(images(16), paddle.to_tensor(turns))])
    result = export(model, path := tmp_path / "m.onnx", [IMAGES, InputSpec([], "int64")])
    assert "step" in result.integer_layers
    for count in (0, 1, turns, turns + 3):
        inputs = images(), paddle.to_tensor(count)
        assert relative_error(run_file("onnxruntime", path, inputs), model(*inputs)) < 0.01


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.experts, self.out = nn.LayerList(conv() for _ in range(3)), conv()

    def forward(self, x, ids):
        total = paddle.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = paddle.nonzero(ids == index).flatten()
            if rows.shape[0] > 0:
                part = F.relu(expert(x.gather(rows)))
                total = total + paddle.index_add(paddle.zeros_like(x), rows, 0, part)
        return self.out(total)


class Towers(Experts):
    def forward(self, x, ids):
        if ids[0] > 1:
            y = F.relu(self.experts[0](x * 9)) + self.experts[2](x * 9)
        else:
            y = F.relu(self.experts[1](x)) + self.experts[2](x)
        return self.out(y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Experts, Towers])
def test_a_branch_that_the_example_skipped_ships(kind, tmp_path):
    model, routes = kind().eval(), [paddle.arange(first, first + 16) % 3 for first in range(3)]
    calibrated(model, [(images(16), ids) for ids in (routes[0] % 2, *routes)])
    export(model, path := tmp_path / "m.onnx", [IMAGES, InputSpec([None], "int64")])
    for ids in routes:
        inputs = images(16), ids
        assert relative_error(run_file("onnxruntime", path, inputs), model(*inputs)) < 0.01


class Autoencoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.code, self.decoder = (conv() for _ in range(4))

    def encode(self, x):
        return self.code(F.relu(self.second(F.relu(self.first(x / 255 - 0.5)))))

    def forward(self, x):
        return self.decoder(self.encode(x))


@pytest.mark.parametrize("as_forward", [False, True])
def test_another_method_that_begins_with_a_scale_ships_on_integers(as_forward, tmp_path):
    model, x = Autoencoder(), paddle.rand([16, 4, 8, 8]) * 255
    in_float = model.encode(x)
    calibrated(model, [x])
    codes = []
    hook = model.decoder.register_forward_pre_hook(lambda _, args: codes.append(args[0]))
    model(x)
    hook.remove()
    np.testing.assert_array_equal(model.encode(x), codes[0])
    shipped = Net(lambda m, x: m.model.encode(x), model=model)
    if as_forward:
        shipped, model.forward = model, model.encode
    assert len(export(shipped, path := tmp_path / "m.onnx", [IMAGES], inputs=x).integer_layers) == 3
    assert relative_error(run_file("onnxruntime", path, [x]), in_float) < 0.1


def test_a_recogniser_goes_into_a_pdmodel(tmp_path):
    def read(m, x):
        return m.out(m.rnn(F.relu(m.conv(x)).mean(2).transpose([0, 2, 1]))[0])

    model = Net(read, conv=conv(), rnn=nn.LSTM(4, 8, direction="bidirect"), out=nn.Linear(16, 9))
    with no_warnings():
        paddle_qat.quantize(model, x := images(16), target="paddle")
    paddle_qat.calibrate(model, [x], method="minmax").eval()
    assert export(model, tmp_path / "m", [IMAGES]).integer_layers == ["conv", "out"]
    assert relative_error(run_file("paddle", tmp_path / "m", [x]), model(x)) < 0.03


def test_unpooling_goes_by_the_places_of_unrounded_values(tmp_path):
    def forward(m, x):
        pooled, places = F.max_pool2d(x, 2, return_mask=True)
        return m.out(F.max_unpool2d(m.middle(pooled), places, 2))

    model = calibrated(Net(forward, middle=conv(), out=conv()), [x := images(64)])
    export(model, path := tmp_path / "m.onnx", [IMAGES], inputs=x)
    assert relative_error(run_file("onnxruntime", path, [x]), model(x)) < 0.005


def ending_in(function):
    return nn.Sequential(conv(), Net(lambda m, x: function(x)))


class Decides(nn.Layer):
    def forward(self, x):
        return x * 2 if x.mean() > 0 else x


@pytest.mark.parametrize(
    ("target", "ending", "op", "ways"),
    [
        ("onnxruntime", paddle.lgamma, "lgamma", ["leave .onnx off"]),
        ("openvino", paddle.lgamma, "lgamma", ["without a target"]),
        ("paddle", paddle.lgamma, "lgamma", ["without a target"]),
        ("paddle", paddle.sinh, "sinh", ["target='onnxruntime'", "without a target"]),
        (
            "tensorrt",
            lambda x: x.masked_select(x > 0),
            "Compress",
            ["target='onnxruntime'", "without a target"],
        ),
        ("paddle", Decides(), "if", ["target='onnxruntime'", "without a target"]),
    ],
)
def test_quantize_names_what_export_will_refuse_and_ways_that_work(
    target, ending, op, ways, tmp_path
):
    model = nn.Sequential(conv(), ending) if op == "if" else ending_in(ending)
    with pytest.warns(UserWarning, match=rf"(?s)export will refuse.*  {op}: .*\(in 1\)") as caught:
        calibrated(model, [images()], target)
    with pytest.raises(ValueError, match=op) as refusal:
        export(model, tmp_path / ("m" if target == "paddle" else "m.onnx"), [IMAGES])
    assert str(refusal.value).splitlines()[-1] in str(caught[0].message)
    every = "leave .onnx off", "target='onnxruntime'", "target='paddle'", "without a target"
    assert [way for way in every if way in str(refusal.value)] == ways


@pytest.mark.parametrize("target", ["onnxruntime", "paddle"])
def test_quantize_does_not_trace_an_ordinary_model(target, monkeypatch):
    traces = []
    monkeypatch.setattr(forecast, "_refusal", lambda *_: traces.append(True))
    paddle_qat.quantize(Autoencoder(), images(), target=target)
    assert not traces


def test_an_op_that_no_output_needs_is_not_warned_of():
    with no_warnings():
        calibrated(ending_in(lambda x: [x.lgamma(), x][1]), [images()])
    assert not any(paddle.get_flags("FLAGS_low_precision_op_list").values())


def test_the_holder_of_a_saved_model_is_not_told_to_change_its_code(tmp_path):
    paddle.jit.save(ending_in(paddle.sinh), str(tmp_path / "inference"), [IMAGES])
    with pytest.warns(UserWarning, match="You can quantize with target='onnxruntime'"):
        paddle_qat.quantize(paddle_qat.load_inference_model(tmp_path), images(), target="paddle")


@pytest.mark.parametrize(("width", "words"), [(4, "neither smaller"), (256, "is smaller")])
def test_only_a_smaller_file_is_called_smaller(width, words, tmp_path):
    model = calibrated(nn.Sequential(nn.Linear(width, width)), [x := paddle.randn([8, width])])
    result = export(model, tmp_path / "m", [x])
    assert (result.size < result.float_size) == (width > 4)
    assert words in result.advice
    assert "end the path in .onnx" in result.advice


def test_an_op_that_the_runtime_gets_wrong_ships_in_float(tmp_path, monkeypatch):
    """Without its fence, Paddle Inference clips the terms of an average to the average's range."""
    monkeypatch.setattr(translator, "apply_workarounds", lambda *_: None)
    layers = conv(), nn.ReLU(), conv(), nn.AvgPool2D(8), nn.Conv2D(4, 16, 1)
    model = calibrated(nn.Sequential(*layers), [x := images(64)], "paddle")
    before, expected = state_of(model), model(x)
    result = export(model, tmp_path / "m", [IMAGES], inputs=x)
    assert any("Paddle Inference computes pool2d" in why for why in result.float_sites.values())
    assert result.integer_layers[0] == "0"
    actual = run_file("paddle", tmp_path / "m", [x])
    assert result.error == pytest.approx(
        np.sqrt(np.mean((actual - expected.numpy()) ** 2)) / expected.numpy().std(), 0.01
    )
    assert result.error < 0.05
    assert_state(model, before)
    np.testing.assert_array_equal(model(x), expected)
