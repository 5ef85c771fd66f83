"""What makes the fused kernel fast must not change a result."""

import copy
import multiprocessing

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
    state_of,
    tensor,
)
from paddle import nn

import paddle_qat
from paddle_qat import _kernels
from paddle_qat._kernels import fused, loops, plain, threads
from paddle_qat.preprocess import PACT


def there_and_back(site, values):
    x = tensor(values, True)
    y = site(x)
    y.backward(tensor(np.cos(values)))
    return y.numpy(), x.grad.numpy()


def input_site(**settings):
    return paddle_qat.quantize(nn.Linear(1, 1), **settings).input_site


@pytest.mark.parametrize("recipe", ["default", "paddle", "tensorflow"])
@pytest.mark.parametrize(
    "pact", [PACT(1.0), PACT(1.0, two_sided=False), PACT(None)], ids=["two", "one", "data"]
)
def test_pact_in_the_quantizers_pass_is_pact_in_front_of_it(recipe, pact, monkeypatch):
    site = input_site(recipe=recipe, act_preprocess_layer=pact)
    twin, batches = copy.deepcopy(site), np.random.randn(3, 99) * [[0.1], [2], [1]]
    with monkeypatch.context() as patch:
        patch.setattr(loops, "quantize", None)  # The quantizer's own pass must not run.
        results = [there_and_back(site, batch) for batch in batches]
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: plain)
    assert_same(results, [there_and_back(twin, batch) for batch in batches])
    assert_state(site, state_of(twin))
    assert_close(site.preprocess.alpha.grad, twin.preprocess.alpha.grad, atol=1e-5)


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
def test_inference_reuses_weights_but_never_stale_ones(change, bits, monkeypatch):
    model, x = nn.Sequential(conv(), batch_norm(), nn.ReLU(), conv()), images()
    paddle_qat.calibrate(paddle_qat.quantize(model, x, weight_bits=bits), [x]).eval()
    before = model(x).numpy()
    with monkeypatch.context() as patch:
        patch.setattr(type(model[0]), "_operands", None)
        assert_same(model(x).numpy(), before)
    CHANGES[change](model, x)
    assert (model(x).numpy() != before).any()
    assert_same(model(x).numpy(), copy.deepcopy(model)(x).numpy())
