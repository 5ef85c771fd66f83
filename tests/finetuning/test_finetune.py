import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_same,
    assert_state,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    mlp,
    relative_error,
    state_of,
    structure_of,
)
from paddle import nn
from paddle.nn import functional as F
from target_models import Gated
from versions import needs_pickling

import paddle_qat
from paddle_qat import Rule, finetune
from paddle_qat._calibration.adapting import adapt, adaptable_layers
from paddle_qat._finetuning.descent import Descent
from paddle_qat._planning.scope import named_layers
from paddle_qat.preprocess import PACT


def smooth(count=16):
    """Neighbouring pixels are alike, as in photographs."""
    return F.interpolate(images(count, size=3), size=[8, 8], mode="bilinear")


def cnn(head=None):
    body = conv(4, 8), batch_norm(8), nn.ReLU(), conv(8, 8), batch_norm(8), nn.ReLU()
    return nn.Sequential(*body, *(head or (nn.Flatten(), nn.Linear(512, 5)))).eval()


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm, self.head = conv(), nn.LSTM(32, 16, 2, dropout=0.3), nn.Linear(16, 9)

    def forward(self, x):
        return F.softmax(self.head(self.lstm(self.conv(x).transpose([0, 3, 1, 2]).flatten(2))[0]))


def several():
    def forward(m, x):
        y = F.relu(m.a(x))
        return {"map": m.b(y) * 1000, "best": y.argmax(1), "scores": [m.c(y).mean([2, 3])]}

    return Net(forward, a=conv(), b=conv(), c=conv())


def output_of(model, x):
    with paddle.no_grad():
        outputs = paddle.utils.flatten(model.eval()(x))
    return [y.numpy() for y in outputs if y.dtype == paddle.float32]


def error_of(model, x, wanted):
    return max(map(relative_error, output_of(model, x), wanted))


@pytest.mark.parametrize(
    ("build", "target"),
    [
        (cnn, None),
        (cnn, "onnxruntime"),
        (lambda: cnn([nn.Conv2DTranspose(8, 2, 2, 2)]), "openvino"),
        (Gated, "onnxruntime"),
        (Reader, None),
        (several, "tensorrt"),
    ],
)
@pytest.mark.filterwarnings("ignore:Some weights stay float")
def test_it_beats_plain_rounding_on_other_data(build, target):
    model, batches, other = build(), [smooth() for _ in range(10)], smooth(64)
    wanted = output_of(model, other)
    paddle_qat.quantize(model, batches[0], target=target, weight_bits=3)
    calibrated = calibrate_plainly(copy.deepcopy(model), batches)
    result = finetune(model, batches, steps=20)
    assert result.error < 0.7
    assert error_of(model, other, wanted) < 0.75 * error_of(calibrated, other, wanted)
    assert f"{result.error:.3f}" in str(result)


def test_solving_in_turn_beats_rounding_each_layer_alone():
    model, batches, other = cnn(), [smooth() for _ in range(24)], smooth(256)
    wanted = output_of(model, other)
    paddle_qat.quantize(model, batches[0], weight_bits=4, activation_bits=4)
    adapted, refitted = copy.deepcopy(model), copy.deepcopy(model)
    calibrate_plainly(adapted, batches)
    adapt(adapted, adaptable_layers(adapted), lambda: [((x,), {}) for x in batches])
    finetune(refitted, batches, steps=0)
    assert error_of(refitted, other, wanted) < error_of(adapted, other, wanted)


def test_steps_serve_the_layers_that_cannot_be_solved_for():
    model, batches, other = cnn(), [smooth() for _ in range(10)], smooth(256)
    wanted = output_of(model, other)
    paddle_qat.quantize(model, batches[0], weight_bits=2, weight_preprocess_layer=PACT(5.0))
    before = error_of(paddle_qat.calibrate(model, batches), other, wanted)
    finetune(model, batches, steps=40)
    # Calibration takes most of the gain, and 40 steps add 3 to 5%. Without steps the ratio is 1.
    assert error_of(model, other, wanted) < 0.97 * before


def test_steps_add_to_what_solving_has_gained():
    """Norms and learned ranges are not solved for. Two draws gain 2% and 5% on other data."""
    ratios = []
    for seed in range(2):
        paddle.seed(seed)
        blocks = [[nn.Linear(size, 32), nn.LayerNorm(32), nn.GELU()] for size in (256, 32)]
        model = nn.Sequential(nn.Flatten(), *blocks[0], *blocks[1], nn.Linear(32, 5))
        batches, other = [smooth() for _ in range(20)], smooth(256)
        wanted = output_of(model, other)
        solved = copy.deepcopy(paddle_qat.quantize(model, batches[0], weight_bits=2))
        assert finetune(model, batches, steps=100).error < finetune(solved, batches, steps=0).error
        ratios.append(error_of(model, other, wanted) / error_of(solved, other, wanted))
    assert np.mean(ratios) < 0.985


def test_it_leaves_modes_gradients_randomness_and_pruning_alone():
    model, batches = cnn().train(), [smooth() for _ in range(4)]
    weight = model[3].weight
    weight.set_value(weight * (paddle.rand(weight.shape) > 0.5).astype("float32"))
    zeros, variance = weight.numpy() == 0, model[1]._variance.numpy()
    paddle_qat.quantize(model, batches[0], weight_bits=4)
    model[1].training = False
    modes, random = [layer.training for layer in model.sublayers()], np.random.get_state()[1].copy()
    assert finetune(model, iter(batches), steps=8).error < 1
    assert [layer.training for layer in model.sublayers()] == modes
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not weight.numpy()[zeros].any()
    assert_same(model[1]._variance.numpy(), variance)
    assert_same(np.random.get_state()[1], random)


def test_steps_that_do_harm_are_not_kept(monkeypatch):
    model, batches = cnn(), [smooth() for _ in range(4)]
    paddle_qat.quantize(model, batches[0], weight_bits=4)
    refitted = copy.deepcopy(model)
    finetune(refitted, batches, steps=0)
    monkeypatch.setattr("paddle_qat._finetuning.descent._OTHER_RATE", 300.0)
    finetune(model, batches, steps=8)
    assert_state(model, state_of(refitted))


def test_a_model_that_cannot_be_bettered_stays():
    model = paddle_qat.quantize(nn.Linear(2, 2, bias_attr=False), activation_bits=None)
    model.weight.set_value(np.array([[127, -127], [3, 5]], "float32"))
    before, x = state_of(model), paddle.randn([20, 2])
    assert "nothing came nearer" in str(finetune(model, x, steps=4))
    assert_state(model, before)


@pytest.mark.parametrize("kind", ["ragged", "endless", "labelled", "one batch", "fixed size"])
def test_batches_as_they_come(kind):
    model = nn.Sequential(conv(), nn.ReLU(), conv(), nn.AdaptiveAvgPool2D(2))
    if kind == "fixed size":
        model = Net(lambda m, x: m.body(x.reshape([4, 4, 8, 8])), body=model)
    batches = {
        "ragged": lambda: [smooth(4)[..., index % 3 :, index // 3 :] for index in range(6)],
        "endless": lambda: (smooth(2) for _ in itertools.count()),
        "labelled": lambda: [(smooth(4).numpy(), np.zeros(4, "int64")) for _ in range(4)],
        "one batch": lambda: smooth(32),
        "fixed size": lambda: [smooth(4) for _ in range(6)],
    }[kind]()
    assert finetune(paddle_qat.quantize(model, weight_bits=3), batches, steps=4).error < 0.9


def test_memory_does_not_grow_with_the_batches(monkeypatch):
    monkeypatch.setattr("paddle_qat._calibration.pieces._MOST_BYTES", 2 << 20)

    def peak(count):
        model = paddle_qat.quantize(nn.Sequential(nn.Linear(256, 4)), weight_bits=4)
        tracemalloc.start()
        finetune(model, (np.random.randn(256, 256) for _ in range(count)), steps=count)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(3)
    assert peak(60) < 1.3 * peak(12)


def lopsided():
    """The small weights of the second layer matter, and a few bits lose them."""
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2), nn.Linear(2, 3))
    model[0].weight.set_value(paddle.sign(model[0].weight))
    model[3].weight.set_value(paddle.sign(model[3].weight))
    return model


def closeness(model, x):
    wanted = output_of(model, x)
    return lambda other: -100 * error_of(other, x, wanted)


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_a_budget_gives_the_harmful_layer_more_bits_and_rules_that_rebuild_it(target, tmp_path):
    model, batches = lopsided(), [paddle.randn([32, 6]) for _ in range(10)]
    fresh, metric = copy.deepcopy(model), closeness(model, paddle.randn([200, 6]))
    options = {"target": target, "weight_bits": 2}
    paddle_qat.quantize(model, batches[0], rules=[Rule("3", activation_bits=8)], **options)
    result = finetune(model, batches, steps=10, metric=metric, max_drop=6)
    assert result.budget_met
    assert result.metric_before < -6 <= result.metric_after == metric(model)
    assert list(map(repr, result.added_rules)) == ["Rule('2', weight_bits=8)"]
    assert "Rule('3', activation_bits=8),\n    Rule('2', weight_bits=8)," in str(result)

    paddle_qat.quantize(fresh, batches[0], rules=result.rules, **options)
    paddle_qat.load_state_dict(fresh, model.state_dict())
    assert_same(output_of(fresh, batches[0]), output_of(model, batches[0]))
    assert paddle_qat.export(model, tmp_path / "m.onnx", [batches[0]]).relative_difference < 0.02


def test_at_eight_bits_layers_go_to_float_and_an_impossible_budget_says_so():
    model, batches = mlp(), [paddle.randn([32, 6]) for _ in range(4)]
    metric = closeness(model, batches[0])
    paddle_qat.quantize(model.train())
    with pytest.warns(UserWarning, match="did not meet max_drop=0"):
        result = finetune(model, batches, steps=2, metric=metric, max_drop=0)
    assert "NOT met" in str(result)
    assert [rule._skip for rule in result.rules] == [True]
    assert len(paddle_qat.summary(model).to_dict()["sites"]) == 2


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("build", [cnn, Gated, Reader, lambda: nn.TransformerEncoderLayer(8, 2, 8)])
@pytest.mark.filterwarnings("ignore:Some weights stay float")
def test_quantizing_can_be_undone(build, target):
    model = build()
    x = paddle.randn([2, 3, 8]) if isinstance(model, nn.TransformerEncoderLayer) else images()
    wanted, before = output_of(model, x), structure_of(model)
    paddle_qat.quantize(model, x, target=target, quant_delay=2)
    model._origin.undo(model)
    assert structure_of(model) == before
    assert_same(output_of(model, x), wanted)
    assert list(named_layers(model)) == [name for name, *_ in before]


@needs_pickling
def test_a_lambda_among_the_rules_still_pickles_and_then_refuses_a_budget():
    model = paddle_qat.quantize(mlp(), rules=[Rule(lambda name: name == "0", weight_bits=4)])
    with pytest.raises(ValueError, match="load the checkpoint with"):
        finetune(pickle.loads(pickle.dumps(model)), [], metric=len, max_drop=1)


ROWS = [paddle.ones([4, 6])] * 3


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "batches is empty"),
        (iter(()), {}, "generator is spent"),
        ([paddle.ones([1, 6])], {}, "two batches, or two examples"),
        ([paddle.ones([4, 5])] * 3, {}, "inputs of shapes"),
        ([paddle.ones([4, 6]) * np.nan] * 3, {}, "NaN"),
        (ROWS, {"steps": -1}, "steps must be"),
        (ROWS, {"max_drop": 1}, "needs a metric"),
        (ROWS, {"metric": 0.9}, "function of the model"),
        (ROWS, {"metric": lambda model: np.nan}, r"metric\(model\) is nan in float"),
        (ROWS, {"metric": lambda model: "good"}, "one number"),
    ],
)
@pytest.mark.filterwarnings("ignore:calibrate found no range", "ignore:.*has no range")
def test_bad_input_is_named_and_changes_nothing(batches, options, message):
    model = paddle_qat.quantize(mlp(), weight_bits=4)
    state, structure = state_of(model), structure_of(model)
    with pytest.raises((TypeError, ValueError), match=message):
        finetune(model, batches, **options)
    assert_state(model, state)
    assert structure_of(model) == structure


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match="no quantizers"):
        finetune(mlp(), ROWS)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_call_says_where_it_left_the_model(error, monkeypatch):
    model, batches = cnn().train(), [smooth() for _ in range(4)]
    paddle_qat.quantize(model, batches[0], weight_bits=4)
    expected, step = copy.deepcopy(model), Descent.step
    if error is KeyboardInterrupt:
        finetune(expected, batches, steps=0)

    def step_and_stop(self, loss):
        step(self, loss)
        raise error("stop")

    monkeypatch.setattr(Descent, "step", step_and_stop)
    with pytest.raises(error, match="best state" if error is KeyboardInterrupt else "as it was"):
        finetune(model, batches, steps=9)
    assert_state(model, state_of(expected))
    assert all(layer.training for layer in model.sublayers(include_self=True))
