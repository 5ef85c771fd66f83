"""Paddle's own tools give the eager result."""

import copy

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    assert_state,
    calibrate_plainly,
    images,
    mlp,
    relative_error,
    report,
    state_of,
    train,
)
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec
from test_users_model import residual_model

import paddle_qat
from paddle_qat.preprocess import PACT

LOW_BITS = {"weight_bits": 4, "activation_bits": 4, "act_preprocess_layer": PACT(3.0)}


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("settings", [{}, LOW_BITS], ids=["8 bits", "4 bits"])
def test_to_static(full_graph, settings):
    x, labels = paddle.randn([8, 6]), paddle.randint(0, 3, [8])
    eager = paddle_qat.calibrate(paddle_qat.quantize(mlp(), x, **settings), [x / 2])
    static = paddle.jit.to_static(copy.deepcopy(eager), full_graph=full_graph)
    assert_close(train(static, x, labels, 4), train(eager, x, labels, 4), rtol=1e-4)
    assert_close(static.eval()(x).numpy(), eager.eval()(x).numpy(), atol=1e-4)


def test_a_full_graph_says_that_it_cannot_search_for_a_start():
    model = paddle.jit.to_static(paddle_qat.quantize(mlp(), weight_bits=4), full_graph=True)
    with pytest.warns(UserWarning, match="calibrate.* before to_static"):
        assert np.isfinite(model(paddle.randn([2, 6])).numpy()).all()


@pytest.mark.parametrize("settings", [{}, LOW_BITS], ids=["8 bits", "4 bits"])
def test_jit_save(tmp_path, settings):
    x = images()
    model = nn.Sequential(
        paddle.vision.models.resnet.BasicBlock(4, 4), nn.Flatten(), nn.Linear(256, 3)
    )
    model = Net(lambda m, x: m.body(x) + m.side(x.flatten(1)), body=model, side=nn.Linear(256, 3))
    expected = (
        paddle_qat.calibrate(paddle_qat.quantize(model, x, **settings), [x]).eval()(x).numpy()
    )
    paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([None, 4, 8, 8])])
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x).numpy(), expected, atol=1e-4)


def test_model_fit():
    x, labels = paddle.randn([8, 6]), paddle.randint(0, 3, [8, 1])
    network = paddle_qat.quantize(mlp(), x, quant_delay=2, **LOW_BITS)
    twin, model = copy.deepcopy(network), paddle.Model(network)
    model.prepare(
        paddle.optimizer.Adam(3e-3, parameters=network.parameters()), nn.CrossEntropyLoss()
    )
    model.fit(
        paddle.io.TensorDataset([x, labels]), batch_size=8, epochs=3, shuffle=False, verbose=0
    )
    train(twin, x, labels, 3)
    assert_state(network, state_of(twin))


def test_paddle_summary_counts_the_weights_and_moves_no_range():
    model, x = residual_model(), images()
    expected = paddle.summary(model, input=x)["trainable_params"]
    paddle_qat.calibrate(paddle_qat.quantize(model, x), [x])
    before = state_of(model)
    assert paddle.summary(model, input=x * 9)["trainable_params"] == expected
    assert_state(model, before)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("traced", [True, False])
def test_recompute_updates_ranges_once(reentrant, traced):
    def forward(m, x):
        x = m.first(x)
        if m.recomputes:
            return recompute(m.block, x, use_reentrant=reentrant, preserve_rng_state=False)
        return m.block(x)

    x, labels = paddle.randn([8, 6]), paddle.randint(0, 3, [8])
    model = Net(forward, first=nn.Linear(6, 6), block=mlp())
    model.recomputes = False
    twin = copy.deepcopy(paddle_qat.quantize(model, x if traced else None, quant_delay=2))
    model.recomputes = True
    assert train(model, x, labels, 3) == train(twin, x, labels, 3)
    assert_state(model, state_of(twin))


def test_gradients_accumulate(kernel):
    x = paddle.randn([8, 6])
    whole = paddle_qat.calibrate(paddle_qat.quantize(mlp(), x, **LOW_BITS), [x])
    halves = copy.deepcopy(whole)
    whole(x).square().sum().backward()
    losses = [halves(half).square().sum() for half in x.split(2)]
    for loss in losses:
        loss.backward()
    for own, other in zip(halves.parameters(), whole.parameters()):
        assert_close(own.grad, other.grad, atol=1e-4)


def test_sync_batch_norm_conversion_keeps_sites_and_folds(tmp_path):
    x = images()
    model = paddle_qat.calibrate(paddle_qat.quantize(residual_model(), x, activation_bits=4), [x])
    expected, folds = model.eval()(x).numpy(), report(model, "folds")
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model[3].bn2, nn.SyncBatchNorm)
    # It has no CPU kernel, so only export can run it here.
    result = paddle_qat.export(model, tmp_path / "model", [x])
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x).numpy(), expected, atol=1e-4)
    assert (result.float_sites, report(model, "folds")) == ({}, folds)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("settings", [{}, LOW_BITS], ids=["8 bits", "4 bits"])
def test_other_dtypes(kernel, dtype, settings):
    x = paddle.randn([8, 6]).astype(dtype)
    layer = calibrate_plainly(
        paddle_qat.quantize(nn.Linear(6, 4), **settings), [x.astype("float32")]
    )
    layer.weight.set_value(layer.weight.astype(dtype).astype("float32"))
    sites, ranges = (layer.input_site, layer.weight_site), state_of(layer.input_site.quantizer)
    expected = [
        site.eval()(y.astype("float32")).astype(dtype) for site, y in zip(sites, (x, layer.weight))
    ]
    layer.to(dtype=dtype)
    assert_state(layer.input_site.quantizer, ranges)
    x.stop_gradient = False
    for site, given, wanted in zip(sites, (x, layer.weight), expected):
        y = site(given)
        y.astype("float32").sum().backward()
        assert y.dtype == given.grad.dtype == wanted.dtype
        assert_same(y.astype("float32").numpy(), wanted.astype("float32").numpy())


def test_moving_to_a_device_changes_no_result():
    x = images()
    model = paddle_qat.calibrate(paddle_qat.quantize(residual_model(), x, **LOW_BITS), [x]).eval()
    expected = model(x).numpy()
    assert relative_error(model.to("cpu")(x).numpy(), expected) == 0
