"""Rounding is all that is added, and the file is the model. tests/seeds.py tries more seeds."""

import copy

import numpy as np
import paddle
import pytest
from helpers import relative_error
from paddle.static import InputSpec
from random_models import RandomModel, SharedTower, random_inputs
from runtimes import run_outputs

import paddle_qat
from paddle_qat._config.targets import TARGETS
from paddle_qat._planning.plan import FLOAT_IS_FASTER
from paddle_qat._planning.regions import Regions
from paddle_qat.quantizers import IntGrid, MovingAverage, Quantizer

SEEDS = range(20)
SPEC = [InputSpec([None, 3, None, None]), InputSpec([None, 5], "int64")]

pytestmark = pytest.mark.filterwarnings("ignore")


def target_for(seed):
    return [*TARGETS, None][seed % (len(TARGETS) + 1)]


def model_for(target, seed):
    return RandomModel(seed, may_branch=target != "paddle")  # A .pdmodel has no if or while.


@pytest.mark.parametrize("seed", [*filter(target_for, SEEDS)])
def test_on_a_fine_grid_the_model_is_float(seed, monkeypatch):
    check_on_a_fine_grid(target_for(seed), seed, monkeypatch)


@pytest.mark.parametrize("seed", [*SEEDS, 33])  # That one has a site that two branches share.
def test_the_file_is_the_model_on_other_inputs(seed, tmp_path):
    check_the_file(target_for(seed), seed, tmp_path)


@pytest.mark.parametrize("seed", range(100, 104))
def test_any_regions_may_stay_float(seed, tmp_path, monkeypatch):
    def every_other(self, chosen):
        return {region for region in self._served if (region + seed) % 2}

    monkeypatch.setattr(Regions, "_cut", every_other)
    result = check_the_file("onnxruntime", seed, tmp_path)
    assert FLOAT_IS_FASTER in result.float_sites.values()


def outputs_and_gradients(model, inputs, parameters):
    outputs = paddle.utils.flatten(model(*inputs))
    paddle.seed(0)
    loss = sum((y * paddle.randn(y.shape)).mean() for y in outputs)
    gradients = paddle.grad([loss], parameters, allow_unused=True)
    return outputs, np.concatenate([g.numpy().ravel() for g in gradients if g is not None])


def check_on_a_fine_grid(target, seed, monkeypatch):
    for name, value in (
        ("weight_bits", range(17)),
        ("activation_bits", range(17)),
        ("gate_bits", 16),
    ):
        monkeypatch.setitem(vars(TARGETS[target]), name, value)
    monkeypatch.setitem(vars(TARGETS[target]), "pair_sum_bits", None)
    model, inputs = model_for(target, seed), random_inputs()
    reference = copy.deepcopy(model)
    parameters = model.parameters(), reference.parameters()
    grid = IntGrid(16, symmetric=TARGETS[target].zero_points == "none")
    fine = Quantizer(grid, MovingAverage(0.0), gradient="rounded")
    example = [x[:1] for x in inputs]
    paddle_qat.quantize(
        model,
        example,
        target=target,
        weight_bits=16,
        act_quantize_layer=fine,
        freeze_bn_delay=10**6,
    )

    def compare():
        (actual, gradients), (expected, wanted) = (
            outputs_and_gradients(each, inputs, own)
            for each, own in zip((model, reference), parameters)
        )
        assert max(map(relative_error, actual, expected)) < 0.01
        known = np.isfinite(wanted)  # Paddle's mish and silu have no gradient for large inputs.
        # Ties in a maximum fall either way.
        assert relative_error(gradients[known], wanted[known]) < 0.15

    for is_edited in (False, True):
        for each in (model, reference):
            each.train()
            if is_edited:
                each.edit()
        compare()
        # Without a margin, rounding pushes an extreme out of its range, and so stops its gradient.
        noise = 0.02 * paddle.randn(inputs[0].shape)
        around = [(inputs[0] + sign * noise, inputs[1]) for sign in (-1, 0, 1)]
        paddle_qat.calibrate(model, around, method="minmax").eval()
        reference.eval()
        compare()
        assert relative_error(*(each.features(*inputs, []) for each in (model, reference))) < 0.01
    for pair in zip(model.blocks, reference.blocks):
        if isinstance(pair[0], SharedTower):
            x = 20 * paddle.randn([2, 8, 4, 4])
            assert relative_error(*(each.embed(x) for each in pair)) < 0.01


def check_the_file(target, seed, folder):
    model = model_for(target, seed)
    batches = [random_inputs() for _ in range(3)]
    paddle_qat.quantize(model, [x[:1] for x in batches[0]], target=target)
    if seed % 3 == 0:
        model.edit()
    paddle_qat.calibrate(model, batches, adapt_weights=seed % 7 == 0).eval()
    path = folder / ("model" if target in ("paddle", None) else "model.onnx")
    names = ["scores", "boxes"] if model.returns_a_dict else None
    result = paddle_qat.export(model, path, SPEC, output_names=names)
    inputs = random_inputs(5, 16 if model.needs_even_sizes else 15, 10)

    def outputs():
        y = model(*inputs)
        return [y[name] for name in names] if names else [y]

    expected = outputs()
    with paddle_qat.disabled(model):
        in_float = outputs()
    shipped = run_outputs(target, path, inputs)
    noise, error, to_float = (
        max(map(relative_error, *pair))
        for pair in ((expected, in_float), (shipped, expected), (shipped, in_float))
    )
    # These two hand a float op its operand unrounded, so their files may be nearer to float.
    rounds_less = target in ("paddle", "openvino") and noise / 4 < to_float < 1.1 * noise
    assert rounds_less or error < 0.002 + 1.5 * min(noise, 0.04), (
        f"{error:.1%} off, and the model {noise:.1%}"
    )
    return result
