"""What makes the fused kernel fast must not change a result."""

import copy
import multiprocessing
from unittest import mock

import hypothesis
import numpy as np
import paddle
import pytest
from helpers import (
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    state_of,
    tensor,
)
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn
from target_models import Affine

import paddle_qat
from paddle_qat import _kernels
from paddle_qat._kernels import fused, plain, threads
from paddle_qat._plugin import SiteInfo
from paddle_qat._runtime.site import Site
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import Fixed, IntGrid, Learned, MinMax, MovingAverage, Quantizer
from paddle_qat.quantizers._compiled import COMPILED
from paddle_qat.quantizers._ranges import PairedMinMax
from paddle_qat.quantizers._saturation import SaturationBounds
from paddle_qat.wrappers._operands import KernelMath


def there_and_back(site, values):
    x = tensor(values, True)
    y = site(x)
    y.backward(tensor(np.cos(np.arange(x.size)).reshape(x.shape)))
    return y.numpy(), x.grad.numpy()


def counting(cls, method):
    return mock.patch.object(cls, method, autospec=True, side_effect=getattr(cls, method))


def input_site(**settings):
    return paddle_qat.quantize(nn.Linear(1, 1), **settings).input_site


@pytest.mark.parametrize("recipe", ["default", "paddle", "tensorflow"])
@pytest.mark.parametrize(
    "pact", [PACT(1.0), PACT(1.0, two_sided=False), PACT(None)], ids=["two", "one", "data"]
)
def test_pact_in_the_quantizers_pass_is_pact_in_front_of_it(recipe, pact, monkeypatch):
    site = input_site(recipe=recipe, act_preprocess_layer=pact)
    twin, batches = (
        copy.deepcopy(site),
        np.random.randn(6, 99) * [[0.1], [2], [1], [0.01], [0.01], [0.01]],
    )
    batches[3:], batches[4, 0], batches[5, 0] = abs(batches[3:]), np.inf, np.nan
    results = [there_and_back(site, batches[0])]
    with counting(fused.Job, "quantize") as passes:
        results += [there_and_back(site, batch) for batch in batches[1:]]
    assert passes.call_count == len(batches) - 1
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: plain)
    assert_same(results, [there_and_back(twin, batch) for batch in batches])
    assert_state(site, state_of(twin))
    assert_close(site.preprocess.alpha.grad, twin.preprocess.alpha.grad, atol=1e-5)


@given(
    source=st.sampled_from(
        [
            MinMax(),
            MinMax(0.7),
            MovingAverage(),
            MovingAverage(0.5, start=1.0),
            Learned(),
            Fixed(-0.3, 2.0),
            Fixed(0.5, 1.0),
        ]
    ),
    grid=st.builds(IntGrid, st.integers(1, 16), st.booleans(), st.booleans()),
    axis=st.sampled_from([None, 0, 1, -1]),
    role=st.sampled_from(["weight", "input"]),
    size=st.sampled_from([1e-12, 1, 1e12]),
)
@hypothesis.settings(max_examples=150)
def test_compiled_ranges_give_the_bits_of_the_ranges_own_arithmetic(source, grid, axis, role, size):
    def history():
        quantizer = Quantizer(grid, source, axis is not None, axis=axis)
        quantizer.bind_site(SiteInfo("layer", role, grid.bits, (3, 4, 5), 0, 3))
        rng, results = np.random.default_rng(0), []
        for factor in (0, 1, 3, 0, 0.2, None):
            quantizer.train() if factor is not None else quantizer.eval()
            values = rng.standard_normal((3, 4, 5)) * size * (2 if factor is None else factor)
            results += there_and_back(quantizer, values)
            for parameter in quantizer.parameters():
                parameter.set_value(rng.normal(0, 0.1, parameter.shape).astype("float32"))
        gradients = [parameter.grad.numpy() for parameter in quantizer.parameters()]
        return [*results, *gradients, *state_of(quantizer).values()]

    compiled = history()
    with mock.patch.dict(COMPILED, clear=True):
        for actual, expected in zip(compiled, history()):
            assert_same(actual, expected)


def assert_compiling_changes_nothing(quantizer, batches):
    twin = copy.deepcopy(quantizer)
    with counting(Quantizer, "_step_by_step") as slow_calls:
        results = [there_and_back(quantizer, batch) for batch in batches]
    assert slow_calls.call_count == 0
    with mock.patch.dict(COMPILED, clear=True):
        assert_same(results, [there_and_back(twin, batch) for batch in batches])
    assert_state(quantizer, state_of(twin))


@pytest.mark.parametrize("ends", [(-3, np.inf), (-3, 3), (-np.inf, np.inf)], ids=str)
@pytest.mark.parametrize("anchors", [[], [-7.5], [0.1, 40.0]], ids=str)
@pytest.mark.parametrize("bits", [2, 8])
def test_so_they_do_inside_a_window(ends, anchors, bits):
    quantizer = Quantizer(IntGrid(bits, symmetric=False), MovingAverage())
    quantizer.window = SaturationBounds(*ends, [lambda at=at: tensor([at]) for at in anchors])
    batches = np.random.randn(5, 99) * [[0], [4], [0.1], [0.1], [9]]
    assert_compiling_changes_nothing(quantizer, batches)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ([5, 4, 3, 3], 0),
        ([5, 6, 1, 1], 0),
        ([1, 2, 3], 0),
        ([5, 3, 3, 3], 0),
        ([5, 1, 3, 3], 0),
        ([6, 5], 1),
        ([2, 5], 1),
        ([6, 1], 1),
        ([7, 5], 1),
    ],
    ids=str,
)
def test_so_they_do_for_sums_of_neighbouring_weights(shape, axis):
    quantizer = Quantizer(IntGrid(8, narrow=True), PairedMinMax(), True, axis=axis)
    assert_compiling_changes_nothing(quantizer, np.random.randn(3, *shape))


def gated(**settings):
    model = nn.Sequential(conv(), nn.Hardswish(), conv())
    return paddle_qat.quantize(model, images(), target="onnxruntime", **settings)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_hardswish_in_one_pass_is_its_gate_and_its_product(delay, monkeypatch):
    model, batches = gated(quant_delay=delay), np.random.randn(4, 2, 4, 8, 8) * 3
    twin = copy.deepcopy(model)
    with counting(fused.Job, "hardswish") as passes:
        results = [there_and_back(model, batch) for batch in batches]
    assert 0 < passes.call_count <= len(batches) - bool(delay)
    monkeypatch.setattr(Quantizer, "fused_hardswish", lambda *_: None)
    for (y, gradient), batch in zip(results, batches):
        expected = there_and_back(twin, batch)
        assert_same(y, expected[0])
        assert_close(gradient, expected[1], atol=1e-5)


def test_that_pass_refuses_a_second_derivative_as_paddle_does():
    x = tensor(np.random.randn(9), True)
    with pytest.raises(Exception, match="no second derivative"):
        paddle.grad(fused.Job(x, None).hardswish(255).sum(), x, create_graph=True)


@pytest.mark.parametrize("rectifier", [nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("pact", [None, PACT(3.0), PACT(9.0), PACT(None)], ids=str)
def test_a_relu_in_the_quantizers_pass_is_a_relu_in_front_of_it(rectifier, bits, pact, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), rectifier(), nn.Linear(4, 4))
    paddle_qat.quantize(model, paddle.ones([1, 4]), activation_bits=bits, act_preprocess_layer=pact)
    layer, twin = model[1], copy.deepcopy(model[1])
    batches = np.random.randn(3, 99) * [[2], [5], [0.3]]
    batches[1, :3], batches[2, :3] = [0, 6, 3], [np.inf, -np.inf, np.nan]
    results = [there_and_back(layer, batches[0])]
    with counting(fused.Job, "quantize") as passes, counting(rectifier, "forward") as own_passes:
        results += [there_and_back(layer, batch) for batch in batches[1:]]
    assert (passes.call_count, own_passes.call_count) == (len(batches) - 1, 0)
    monkeypatch.setattr(Site, "call_after_relu", lambda site, x, _, relu: site.call(relu()))
    assert_same(results, [there_and_back(twin, batch) for batch in batches])
    assert_state(layer, state_of(twin))
    for own, other in zip(layer.parameters(), twin.parameters()):
        assert_close(own.grad, other.grad, atol=1e-5)
    assert isinstance(layer, rectifier)


def test_hooks_on_a_site_and_its_quantizer_still_run():
    x, seen = paddle.randn([2, 6]), []
    model = paddle_qat.quantize(mlp(), x)
    for layer in (model[1].output_site, model[2].weight_site.quantizer):
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(x)
    assert seen[0].min() == 0
    assert seen[1] is model[2].weight


@pytest.mark.parametrize(
    "settings", [{}, {"activation_bits": 4}, {"act_preprocess_layer": PACT(1.0)}], ids=str
)
def test_threads_change_nothing(settings, monkeypatch):
    values = np.random.randn(1001)
    expected = there_and_back(input_site(**settings), values)
    monkeypatch.setattr(threads, "_LEAST_SIZE", 10)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert_same(there_and_back(input_site(**settings), values), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_threads_work_in_a_forked_worker(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_SIZE", 10)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x = tensor(np.arange(100))

    def check():
        assert fused.extremes(x, None)[1] == 99

    check()
    worker = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_threads_work_beside_the_workers_of_a_data_loader(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_SIZE", 10)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    quantizer = Quantizer(IntGrid(4), MinMax(), True)
    values = np.random.randn(6, 4, 9).astype("float32")
    expected = [quantizer(tensor(example)).numpy() for example in values]

    class Quantized(paddle.io.Dataset):
        def __len__(self):
            return len(values)

        def __getitem__(self, index):
            return quantizer(tensor(values[index])).numpy()

    loader = paddle.io.DataLoader(Quantized(), num_workers=2, use_shared_memory=False, timeout=60)
    assert_same(
        [quantizer(batch[0]).numpy() for batch in loader],
        [quantizer(tensor(example)).numpy() for example in expected],
    )


def step(model, x):
    with paddle.enable_grad():
        model(x).sum().backward()
    paddle.optimizer.SGD(0.01, parameters=model.parameters()).step()


def swap_two(model, x):
    weight = model[0].weight.numpy()
    weight[0, 0, 0, :2] = weight[0, 0, 0, 1::-1].copy()
    model[0].weight.set_value(weight)


CHANGES = {
    "optimizer": step,
    "swap": swap_two,
    "in place": lambda model, x: model[0].weight.scale_(-1),
    "statistics": lambda model, x: model[1]._mean.scale_(2),
    "bias": lambda model, x: model[3].bias.add_(paddle.ones([4])),
    "ranges": lambda model, x: paddle_qat.calibrate(model, [x * 3]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("bits", [8, 4])
@paddle.no_grad()
def test_inference_reuses_weights_but_never_stale_ones(change, bits):
    model, x = nn.Sequential(conv(), batch_norm(), nn.ReLU(), conv()), images()
    paddle_qat.calibrate(paddle_qat.quantize(model, x, weight_bits=bits), [x]).eval()
    before = model(x).numpy()
    with counting(KernelMath, "operands") as weights_quantized:
        assert_same(model(x).numpy(), before)
    assert weights_quantized.call_count == 0
    CHANGES[change](model, x)
    assert (model(x).numpy() != before).any()
    assert_same(model(x).numpy(), copy.deepcopy(model)(x).numpy())


TARGET_CHANGES = {
    "gain in front": lambda model: model[2].gain.scale_(1.5),
    "shift in front": lambda model: model[2].shift.scale_(1.5),
    "shift behind": lambda model: model[5].shift.scale_(1.5),
    "variance": lambda model: model[4]._variance.scale_(2),
    "input mean": lambda model: model[3].input_mean_site.sums.scale_(9),
    "input range": lambda model: model[3]._ports.current.source.quantizer.range.state[:2].scale_(2),
}


@pytest.mark.parametrize("change", TARGET_CHANGES)
@paddle.no_grad()
def test_so_it_does_with_folded_affines_and_a_corrected_bias(change):
    layers = conv(), nn.ReLU(), Affine(0.7, -0.3), conv(), batch_norm(), Affine(), conv()
    model, x = nn.Sequential(*layers), images()
    paddle_qat.calibrate(paddle_qat.quantize(model, x, target="onnxruntime"), [x]).eval()
    with paddle.enable_grad():
        uncached = model(x).numpy()
    model(x)
    with counting(KernelMath, "operands") as weights_quantized:
        assert_same(model(x).numpy(), uncached)
    assert weights_quantized.call_count == 0
    TARGET_CHANGES[change](model)
    changed = model(x).numpy()
    assert (changed != uncached).any()
    with paddle.enable_grad():
        assert_same(changed, model(x).numpy())
