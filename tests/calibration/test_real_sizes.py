"""Bounded work on large or endless data, and endings that hide the scores."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    calibrate_plainly,
    conv,
    images,
    mlp,
    no_warnings,
    relative_error,
    report,
)
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from versions import needs_pickling

import paddle_qat
from paddle_qat._calibration import batches as reading
from paddle_qat._calibration import ranges, sample
from paddle_qat._finetuning import api as finetuning


def aimed(model, x, **options):
    return paddle_qat.quantize(model.eval(), x, target="onnxruntime", **options)


def shapes_with_gradients(model):
    shapes = []

    def note(layer, args, y):
        if not y.stop_gradient:
            y.register_hook(lambda gradient: shapes.append(tuple(args[0].shape)))

    model.register_forward_post_hook(note)
    return shapes


@pytest.mark.parametrize("shape", [(16, 4, 32, 32), (1, 4, 64, 700)])
@pytest.mark.parametrize("step", ["calibrate", "finetune"])
def test_backward_runs_on_bounded_pieces(shape, step, monkeypatch):
    monkeypatch.setattr(sample, "PIECE_COST", 50_000)
    monkeypatch.setattr(finetuning, "_LARGEST_STEP", 50_000)
    x = paddle.randn(shape)
    rules = [paddle_qat.Rule("*", activation_bits=8)]  # Float would be faster.
    model = aimed(nn.Sequential(conv(), nn.ReLU(), conv()), x, rules=rules)
    shapes = shapes_with_gradients(model)
    getattr(paddle_qat, step)(model, [x, x], **({"steps": 2} if step == "finetune" else {}))
    assert 0 < max(map(np.prod, shapes)) * 2 <= 50_000


def test_ranges_come_from_whole_inputs_though_gradients_come_from_tiles(monkeypatch):
    monkeypatch.setattr(sample, "PIECE_COST", 20_000)
    model = Net(
        lambda m, x: m.head(F.relu(m.conv(x)).sum([2, 3])), conv=conv(), head=nn.Linear(4, 3)
    )
    x = paddle.randn([1, 4, 64, 640])
    expected = model(x)
    assert relative_error(paddle_qat.calibrate(aimed(model, x), [x])(x), expected) < 0.02


def test_a_model_of_one_fixed_size_is_not_cut(monkeypatch):
    monkeypatch.setattr(sample, "PIECE_COST", 100)
    model = Net(
        lambda m, x: m.head(m.conv(x).reshape([2, -1])), conv=conv(), head=nn.Linear(4096, 3)
    )
    x = paddle.randn([2, 4, 8, 128])
    expected = model(x)
    with no_warnings():
        assert relative_error(paddle_qat.calibrate(aimed(model, x), [x, x])(x), expected) < 0.03


def test_no_pass_keeps_the_tensors_of_an_earlier_one():
    model, outputs, alive = aimed(nn.Sequential(conv(), nn.ReLU(), conv()), images()), [], []

    class Token:
        pass

    def note(layer, args, y):
        alive.append(sum(token() is not None for token in outputs))
        y.token = Token()
        outputs.append(weakref.ref(y.token))

    model.register_forward_post_hook(note)
    gc.disable()
    try:
        paddle_qat.calibrate(model, [images() for _ in range(12)])
    finally:
        gc.enable()
    assert len(alive) > 24 and max(alive) <= 1


def test_past_enough_data_only_a_share_of_it_runs(monkeypatch):
    monkeypatch.setattr(ranges, "_COST_TO_COUNT", 11 * 64 * 10)
    model, passes = paddle_qat.quantize(mlp()), []
    model.register_forward_pre_hook(lambda layer, args: passes.append(1))
    # The later batches are the loud ones, as in data that is sorted.
    calibrate_plainly(model, [paddle.rand([64, 6]) * (1 + index // 300) for index in range(600)])
    assert len(passes) < 200
    assert report(model, "sites")[1]["range"][1] > 1.9


@pytest.mark.parametrize("options", [{}, {"adapt_weights": True}])
def test_an_endless_stream_is_cut_and_says_so(options, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 1000)
    with pytest.warns(UserWarning, match="Only the first 11 batches"):
        paddle_qat.calibrate(
            paddle_qat.quantize(mlp()), itertools.repeat(paddle.rand([4, 6])), **options
        )


def test_absurd_steps_take_no_memory(monkeypatch):
    def interrupt(self, loss):
        raise KeyboardInterrupt

    monkeypatch.setattr("paddle_qat._finetuning.descent.Descent.step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        paddle_qat.finetune(paddle_qat.quantize(mlp()), paddle.rand([40, 6]).split(4), steps=10**15)


ENDINGS = {
    "softmax": F.softmax,
    "sigmoid": F.sigmoid,
    "argmax": lambda y: y.argmax(-1),
    "top-k": lambda y: F.sigmoid(y).detach().topk(2)[0],
}


def sure_and_unsure(ending):
    """Large inputs make the model sure, so the slope of its ending sees only the small ones."""
    paddle.seed(0)
    model = Net(
        lambda m, x: ending(m.last(m.first(x))), first=nn.Linear(8, 16), last=nn.Linear(16, 5)
    )
    model.last.weight.set_value(model.last.weight * 30)
    x = paddle.concat([paddle.randn([200, 8]) * 0.02, paddle.randn([56, 8]) * 3])
    return model, x


@pytest.mark.parametrize("name", ENDINGS)
def test_sure_inputs_set_the_ranges_too(name):
    model, x = sure_and_unsure(ENDINGS[name])
    logits = model.last(model.first(x))
    paddle_qat.calibrate(aimed(model, x), [x])
    assert relative_error(model.last(model.first(x)), logits) < 0.07


@pytest.mark.parametrize("name", ENDINGS)
def test_summary_and_finetune_see_behind_the_ending(name):
    model, x = sure_and_unsure(ENDINGS[name])
    x = x[200:] * 100  # Every answer is certain, so no output moves at all.
    aimed(model, x, rules=[paddle_qat.Rule("first", weight_bits=5)])
    ranking = paddle_qat.summary(calibrate_plainly(model, [x]), [x]).to_dict()["sensitivity"]
    assert ranking[0]["layer"] == "first" and ranking[-1]["harm"] > 0
    assert paddle_qat.finetune(model, paddle.randn([640, 8]).scale(300).split(10)).error < 1


def test_the_mean_of_a_flat_area_survives_rounding():
    model = nn.Sequential(conv(), nn.ReLU(), conv(groups=4), nn.ReLU(), conv())
    x = paddle.full([8, 4, 32, 32], 0.3)
    x[:, :, 0, 0] = paddle.randn([8, 4]) * 8
    expected = model(x).mean([0, 2, 3])
    paddle_qat.calibrate(aimed(model, x), [x], method="minmax")
    model[4].output_site.enabled = False
    assert relative_error(model(x).mean([0, 2, 3]), expected) < 0.005


def near_zero_map():
    model = nn.Sequential(conv(), nn.ReLU(), nn.Conv2DTranspose(4, 1, 2, 2), nn.Sigmoid())
    model[2].bias.set_value(paddle.full([1], -18.0))
    return model


def test_a_map_that_is_all_but_zero_exports(tmp_path):
    model = paddle_qat.calibrate(aimed(near_zero_map(), images()), [images()])
    assert paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([None, 4, None, None])]).files


def test_export_checks_on_what_the_model_saw_and_on_odd_sizes(tmp_path):
    x, seen = images(2) + 7, []
    model = paddle_qat.calibrate(aimed(nn.Sequential(conv(), conv()), paddle.zeros(x.shape)), [x])
    with paddle_qat.disabled(model):
        exact = model(x).numpy()
    model = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda _, a: seen.extend(a if paddle.in_dynamic_mode() else ()))
    result = paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([None, 4, None, None])])
    assert any(each.shape == x.shape and (each == x).all() for each in seen)
    assert any(each.shape[2] % 2 and each.shape[3] % 2 for each in seen)
    error = np.sqrt(np.mean((model(x).numpy() - exact) ** 2)) / exact.std()
    assert_close(result.quantization_error, error, rtol=1e-3)
    assert f"on calibration inputs: the file is {result.error:.2%} from the model" in str(result)


@needs_pickling
def test_what_it_saw_is_in_no_pickle_checkpoint_or_file(tmp_path):
    x = paddle.randn([2, 6])
    model = paddle_qat.calibrate(aimed(mlp(), x), [x])
    paddle.save(model.state_dict(), str(tmp_path / "state"))
    paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([None, 6])])
    for content in (pickle.dumps(model), *(path.read_bytes() for path in tmp_path.iterdir())):
        assert x.numpy()[0].tobytes() not in content


def test_a_blank_tile_is_never_the_only_one_to_judge_on():
    read = sample.Sample(conv(), [images(1) for _ in range(30)])
    assert (len(read.fitting), len(read.held_out)) == (26, 4)


def test_biases_and_the_distance_come_from_whole_inputs(monkeypatch, capsys):
    """As with a click on a picture, a tile without the mark gives values that no picture does."""

    def forward(m, x):
        return m.last(F.relu(m.first(x) + 30 * (1 - x.max([1, 2, 3], keepdim=True) / 9)))

    def marked():
        x = np.random.rand(1, 4, 64, 640).astype("float32")
        x[..., 320] = 9
        return paddle.to_tensor(x)

    monkeypatch.setattr(sample, "PIECE_COST", 50_000)
    model, x = Net(forward, first=conv(), last=conv()), marked()
    wanted = model(x)
    aimed(model, x, rules=[paddle_qat.Rule("*", activation_bits=8)])
    paddle_qat.calibrate(model, [marked() for _ in range(6)])
    assert relative_error(model(x), wanted) < 0.15
    assert float(capsys.readouterr().err.split("error is ")[1].partition("%")[0]) < 15
