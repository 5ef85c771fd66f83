import copy
import random
import tracemalloc

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_same,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    relative_error,
    state_of,
    structure_of,
    tensor,
)
from paddle import nn

import paddle_qat
from paddle_qat import Rule
from paddle_qat._report import probing
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import (
    DSQ,
    AqtGrid,
    Binary,
    DoReFa,
    Fixed,
    FloatGrid,
    IntGrid,
    MinMax,
    Quantizer,
)

PASTED = {"Rule": Rule, "PACT": PACT, "Quantizer": Quantizer, "IntGrid": IntGrid, "MinMax": MinMax}


def measured(model, *batches, **options):
    return paddle_qat.summary(model, list(batches), **options).to_dict()


def calibrated(model, x, traced=False, **settings):
    return paddle_qat.calibrate(paddle_qat.quantize(model, x if traced else None, **settings), [x])


def site(data, layer, role):
    return next(row for row in data["sites"] if (row["layer"], row["role"]) == (layer, role))


def advice(data, kind):
    return [piece for piece in data["advice"] if piece["kind"] == kind]


def convnet():
    return nn.Sequential(
        *(conv(), batch_norm(), nn.ReLU(), conv(), nn.ReLU(), nn.Dropout(), nn.Flatten()),
        *(nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 5)),
    )


class Coarse(nn.Layer):
    def forward(self, x):
        return (x * 2).round().clip(-4, 3) / 2


class Broken(nn.Layer):
    def forward(self, x):
        return x / 0


def test_sites_show_grid_granularity_range_and_plugins():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), tensor([[0, 2.55]])
    model[0].weight.set_value(tensor([[0.5, 0], [0, -1]]))
    calibrated(model, x, act_preprocess_layer=PACT(6.0), rules=[Rule("1", weight_bits=None)])
    paddle_qat.calibrate(model, [x], method="minmax")
    summary = paddle_qat.summary(model)
    data = summary.to_dict()
    weight, activation = site(data, "0", "weight"), site(data, "0", "input")
    assert (weight["granularity"], activation["granularity"]) == ("channel", "tensor")
    assert "narrow=True" in weight["grid"]
    assert weight["range"] == pytest.approx([-1, 1])
    assert activation["range"] == pytest.approx([0, 2.55])
    assert "PACT(alpha=6)" in str(summary)
    assert "weight_bits is None" in data["skipped"][0]["reason"]
    assert "cost" not in data


@pytest.mark.parametrize("quantizer", [Quantizer(IntGrid(3), Fixed(-2.0, 1.5)), Coarse()])
def test_noise_clipping_and_levels_add_up_over_batches(quantizer, kernel):
    model = paddle_qat.quantize(nn.Linear(4, 1), activation_bits=3, act_quantize_layer=quantizer)
    x = np.float32([[-3, 0.3, 0.8, 2], [-2.1, 0.4, 1.1, 1.6]])
    y = np.float32([[-2, 0.5, 1, 1.5]] * 2)
    row = site(measured(model, x[:1], x[1:]), "", "input")
    assert row["snr_db"] == pytest.approx(10 * np.log10((x**2).sum() / ((x - y) ** 2).sum()))
    assert (row["clipped"], row["levels_used"], row["levels"]) == (2 / 8, 4, 8)
    assert (sum(row["histogram"]["counts"]), row["histogram"]["ends"]) == (8, [-2, 1.5])
    assert row["histogram"]["low"] <= -3 < 2 <= row["histogram"]["high"]


def test_levels_are_counted_within_a_channel():
    class PerChannel(nn.Layer):
        def forward(self, weight):
            step = weight.abs().max(0)
            return (weight / step).round() * step

    for quantizer in (None, PerChannel):
        model = paddle_qat.quantize(
            nn.Linear(64, 8), weight_bits=2, weight_quantize_layer=quantizer
        )
        assert site(measured(model, paddle.randn([2, 64])), "", "weight")["levels_used"] == 3


@pytest.mark.parametrize(
    ("role", "quantizer", "levels"),
    [
        ("weight", Quantizer(IntGrid(2, narrow=True), MinMax(), group_size=8), 3),
        ("weight", Quantizer(AqtGrid(2, "half_shift"), MinMax(), per_channel=True), 4),
        ("weight", Binary(), 2),
        ("weight", DoReFa(2), 4),
        ("input", Quantizer(IntGrid(3, symmetric=False), MinMax(), per_token=True), 8),
        ("input", Quantizer(FloatGrid.e2m1()), 15),
        ("input", DSQ(2), 4),
        ("input", Binary(), 2),
    ],
    ids=["groups", "aqt", "binary-weight", "dorefa", "tokens", "fp4", "dsq", "binary-input"],
)
def test_every_kind_of_quantizer_is_measured(role, quantizer, levels):
    setting = "weight_quantize_layer" if role == "weight" else "act_quantize_layer"
    x = paddle.randn([4, 16, 32]) * 2
    model = calibrated(nn.Linear(32, 8), x, **{setting: quantizer}).eval()
    before = model.weight if role == "weight" else x
    after = getattr(model, f"{role}_site")(before)
    row = site(measured(model, x), "", role)
    assert row["snr_db"] == pytest.approx(-20 * np.log10(relative_error(after, before)), abs=1e-3)
    assert row["levels_used"] == levels
    assert sum(row["histogram"]["counts"]) == before.size


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("layer", ["0", "3", "7", "9"])
@pytest.mark.parametrize(
    "fault",
    [
        {"weight_bits": 2},
        {"activation_bits": 2},
        {"act_quantize_layer": Quantizer(IntGrid(8), Fixed(-0.1, 0.1))},
        {"act_preprocess_layer": PACT(0.05)},
    ],
    ids=["weights", "activations", "range", "alpha"],
)
def test_a_planted_fault_ranks_first_and_the_advice_mends_it(fault, layer, traced):
    model, x, rules = convnet(), images(64), [Rule(layer, **fault)]
    data = measured(calibrated(copy.deepcopy(model), x, traced, rules=rules), x)
    assert data["sensitivity"][0]["layer"] == layer
    rules.append(eval(advice(data, "worst_layer")[0]["code"], PASTED))
    expected = model.eval()(x)
    mended = relative_error(calibrated(model, x, traced, rules=rules)(x), expected) ** 2
    assert mended < data["output_error"] / 10


def test_output_error_is_that_of_the_layer_alone():
    model, x = mlp().eval(), paddle.randn([16, 6])
    alone = calibrated(copy.deepcopy(model), x, rules=[Rule("2", skip=True)])
    expected = relative_error(alone(x), model(x)) ** 2
    ranking = measured(calibrated(model, x), x[:5], x[5:])["sensitivity"]
    assert {row["layer"]: row["harm"] for row in ranking}["0"] == pytest.approx(expected, rel=1e-3)


def test_reduced_precision_is_ranked_too():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)), paddle.randn([16, 6])
    paddle_qat.reduce_precision(calibrated(model, x), FloatGrid.e5m2())
    data = measured(model, x)
    assert [row["layer"] for row in data["sensitivity"]] == ["1", "0"]
    assert "Widen its format" in data["advice"][0]["message"]


def test_a_fault_in_a_transformer_ranks_first():
    model, x = nn.TransformerEncoderLayer(64, 2, 64), paddle.randn([2, 9, 64])
    rules = [Rule("self_attn.probability", activation_bits=1)]
    data = measured(calibrated(model, x, recipe="transformer", rules=rules), x)
    assert data["advice"][0]["code"] == "Rule('self_attn.probability', activation_bits=8)"


def test_a_metric_decides_the_ranking():
    model = Net(lambda m, x: {"a": m.a(x), "b": m.b(x)}, a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    x = paddle.randn([16, 6])
    target = model(x)["b"].detach()
    calibrated(model, x, rules=[Rule("a", weight_bits=2)])
    assert measured(model, x)["sensitivity"][0]["layer"] == "a"
    data = measured(model, x, metric=lambda m: -(m(x)["b"] - target).abs().mean())
    assert [row["layer"] for row in data["sensitivity"]] == ["b", "a"]
    assert data["metric"] == {"float": 0, "quantized": -data["sensitivity"][0]["harm"]}


def test_noise_masks_and_writes_to_the_input_are_not_harm():
    def forward(m, x):
        y = m.fc(x.scale_(2.0)) + paddle.randn([8, 6])
        return paddle.concat([y, paddle.full([8, 1], -np.inf)], 1)

    model = paddle_qat.quantize(Net(forward, fc=nn.Linear(6, 6)), activation_bits=None)
    assert 0 < measured(model, paddle.randn([8, 6]))["output_error"] < 1e-3


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
def test_a_plugin_that_gives_nan_ranks_first():
    x = paddle.randn([4, 6])
    model = calibrated(mlp(), x, rules=[Rule("2", weight_quantize_layer=Broken)])
    summary = paddle_qat.summary(model, [x])
    assert summary.to_dict()["sensitivity"][0] == {"layer": "2", "harm": None, "output_error": None}
    assert "Rule('2', weight_bits=8, weight_quantize_layer=None)" in str(summary)
    assert "not finite" in summary._repr_html_()


def test_a_healthy_model_is_told_only_its_worst_layer():
    x = images(8)
    data = measured(calibrated(convnet(), x, traced=True), x)
    assert [piece["kind"] for piece in data["advice"]] == ["worst_layer"]


def test_outlier_channels_are_named():
    x, model = paddle.randn([32, 6]) * tensor([1, 1, 1, 1, 80, 1]), mlp()
    model[2].weight.set_value(model[2].weight * tensor([1, 100, 1]))
    data = measured(calibrated(copy.deepcopy(model), x, recipe="paddle"), x)
    assert site(data, "0", "input")["outliers"]["channels"] == [4]
    assert site(data, "2", "weight")["outliers"]["channels"] == [1]
    rules = [eval(piece["code"], PASTED) for piece in advice(data, "outlier_channels")]
    assert not advice(
        measured(calibrated(model, x, recipe="paddle", rules=rules), x), "outlier_channels"
    )


@pytest.mark.parametrize(("alpha", "kind"), [(20.0, "pact_never_clips"), (0.01, "pact_collapsed")])
def test_a_useless_pact_alpha_is_named(alpha, kind):
    x, rules = paddle.randn([32, 6]), [Rule("0", act_preprocess_layer=PACT(alpha))]
    (piece,) = advice(measured(calibrated(mlp(), x, rules=rules), x), kind)
    assert piece["layer"] == "0"
    rules.append(eval(piece["code"], PASTED))
    assert not advice(measured(calibrated(mlp(), x, rules=rules), x), kind)


@pytest.mark.parametrize("quantizer", [None, DSQ])
def test_unseen_ranges_are_named_and_still_warn_later(quantizer):
    model, x = paddle_qat.quantize(mlp(), act_quantize_layer=quantizer).eval(), paddle.randn([2, 6])
    with no_warnings():
        assert "never seen" in str(paddle_qat.summary(model))
        assert "the input of '2'" in advice(measured(model, x), "unseen_range")[0]["message"]
    with pytest.warns(UserWarning, match="has not seen any data"):
        model(x)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_that_is_also_read_in_float_is_named(frozen):
    model = Net(lambda m, x: m.b(m.a(x)) @ m.a.weight.T, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.a.weight.stop_gradient, x = frozen, paddle.randn([2, 4])
    data = measured(calibrated(model, x), x)
    assert [piece["layer"] for piece in advice(data, "weight_read_in_float")] == ["a"]
    assert model.a.weight.stop_gradient == frozen


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("how", ["fresh", "calibrated", "lsq", "tensorflow"])
def test_reporting_leaves_no_trace(how, training):
    model, x = convnet(), images()
    if how == "lsq":
        paddle_qat.ImperativeQuantAware(weight_quantize_type="lsq_weight").quantize(model)
    elif how == "tensorflow":
        calibrated(model, x, traced=True, recipe="tensorflow", quant_delay=2)
    else:
        paddle_qat.quantize(model, x, weight_bits=4, act_preprocess_layer=PACT(None))
    if how == "calibrated":
        paddle_qat.calibrate(model, [x])
    (model.train if training else model.eval)()
    state, structure = state_of(model), structure_of(model)

    def draws_after(action):
        paddle.seed(1), np.random.seed(1), random.seed(1)
        action()
        return paddle.rand([1]).item(), np.random.rand(), random.random()

    def report():
        batches = (images() * 9 * np.random.rand() for _ in range(2))
        paddle_qat.summary(model, batches, metric=lambda m: m.train()(x).mean() + random.random())

    assert draws_after(report) == draws_after(lambda: None)
    assert_state(model, state)
    assert structure_of(model) == structure
    assert all(p.grad is None for p in model.parameters())


def test_outputs_stay_the_same_even_if_a_batch_fails():
    x = images()
    model = calibrated(convnet(), x, traced=True).eval()
    expected, structure = model(x), structure_of(model)
    with pytest.raises(ValueError, match="on batch 1"):
        measured(model, x, images(channels=3))
    assert structure_of(model) == structure
    assert_same(model(x), expected)


def test_it_measures_the_quantized_model_inside_disabled():
    x = images()
    model = calibrated(convnet(), x, traced=True)
    with paddle_qat.disabled(model):
        inside = measured(model, x)
    assert inside == measured(model, x)


def test_memory_does_not_grow_with_the_batches():
    model = calibrated(mlp(), paddle.randn([8, 6]), rules=[Rule("2", act_quantize_layer=Coarse)])

    def peak(count):
        tracemalloc.start()
        paddle_qat.summary(model, (np.random.randn(2000, 6) for _ in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.3 * peak(4)


def test_long_runs_show_progress(monkeypatch, capsys):
    x = paddle.randn([2, 6])
    model = calibrated(mlp(), x)
    capsys.readouterr()
    measured(model, x)
    assert not capsys.readouterr().err
    monkeypatch.setattr(probing, "PROGRESS_DELAY", 0)
    measured(model, x, x)
    assert "0/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batches", "metric", "error", "message"),
    [
        ([], None, ValueError, "batches is empty"),
        (3, None, TypeError, "batches must be"),
        (None, len, ValueError, "needs batches"),
        ([np.ones((1, 6))], "accuracy", TypeError, "metric must be a function"),
        ([np.ones((1, 6))], lambda m: [1], TypeError, "must return one number"),
        ([np.ones((1, 6))], lambda m: np.nan, ValueError, "nan in float"),
        ([np.ones((1, 6))], lambda a, b: 0, TypeError, r"came from metric\(model\)"),
        ([np.full((1, 6), np.nan)], None, ValueError, "batch 0 holds NaN"),
    ],
)
def test_bad_arguments(batches, metric, error, message):
    with pytest.raises(error, match=message):
        paddle_qat.summary(paddle_qat.quantize(nn.Linear(6, 2)), batches, metric=metric)


def test_a_model_that_returns_no_tensor_is_refused():
    model = paddle_qat.quantize(Net(lambda m, x: m.fc(x).tolist(), fc=nn.Linear(2, 2)))
    with pytest.raises(ValueError, match=r"returned no tensor.*or pass a metric"):
        measured(model, paddle.ones([1, 2]))


def test_it_opens_with_a_verdict_and_then_the_advice():
    x, rules = paddle.randn([64, 6]), [Rule("2", weight_bits=2)]
    model = paddle_qat.quantize(mlp(), x, rules=rules)
    assert "Not ready to ship" in str(paddle_qat.summary(model)).splitlines()[1]
    with paddle_qat.disabled(paddle_qat.calibrate(model, [x])):
        wanted = model(x)
    first, second, *rest = str(paddle_qat.summary(model, [x])).splitlines()
    assert first == "Sequential, no target: 2 weights at 2 or 8 bits and 2 activations at 8 bits."
    assert f"the error is {relative_error(model.eval()(x), wanted):.1%}" in second
    assert "Advice" in rest[:3]
