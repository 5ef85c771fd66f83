"""Every way to run backward works through a quantized model, and holds on to little."""

import copy
import gc

import numpy as np
import paddle
import pytest
from helpers import Net, assert_close, assert_same, conv, images, mlp, tensor
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_qat
from paddle_qat._paddle import release
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import Fixed, IntGrid, Learned, Quantizer

SETTINGS = {
    "8 bits": {},
    "4 bits": {"weight_bits": 4, "activation_bits": 4},
    "PACT": {"act_preprocess_layer": PACT(1.0), "weight_preprocess_layer": PACT(0.3)},
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@pytest.fixture(autouse=True)
def release_every_weight(monkeypatch):
    monkeypatch.setattr(release, "_LEAST_SIZE", 1)


def gradients(model):
    return [p.grad.numpy() for p in model.parameters() if p.grad is not None]


def allocated():
    gc.collect()
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def started(model, x, **settings):
    paddle_qat.quantize(model, x, **settings)(x / 2)
    return model


@each_setting
def test_a_retained_graph_gives_its_gradients_again(every_way, settings):
    x = paddle.randn([8, 6])
    model = started(mlp(), x, **settings)
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    once = gradients(model)
    (first,) = paddle.grad(loss, model[0].weight, retain_graph=True)
    loss.backward()
    assert_same(first, once[0])
    assert len(once) == len(model.parameters())
    for twice, expected in zip(gradients(model), once):
        assert_close(twice, 2 * expected)
    with pytest.raises(Exception, match="retain_graph"):
        loss.backward()


@pytest.mark.parametrize("source", [Fixed(-2, 1.5), Learned()], ids=["fixed", "learned"])
def test_a_gradient_of_a_gradient(every_way, source):
    quantizer = Quantizer(IntGrid(3), source)
    quantizer(tensor(np.linspace(-2, 1.5, 8)))
    x = tensor([-9, 0.3, 0.8], True)
    y = quantizer(x)
    (slope,) = paddle.grad((y * y * y).sum(), x, create_graph=True)
    slope.sum().backward()
    assert_close(slope.numpy(), 3 * y.numpy() ** 2 * [0, 1, 1])
    assert_close(x.grad, 6 * y.numpy() * [0, 1, 1])


def test_a_gradient_penalty_is_that_of_the_usual_formula(every_way):
    class ByFormula(nn.Layer):
        def forward(self, x):
            clipped = x.clip(-0.5, 0.375)
            return clipped + ((clipped * 8).round() / 8 - clipped).detach()

    model, values = (
        nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)),
        np.random.randn(9, 6),
    )
    models = model, copy.deepcopy(model)
    for each, quantizer in zip(models, (Quantizer(IntGrid(3), Fixed(-0.5, 0.375)), ByFormula)):
        paddle_qat.quantize(each, weight_quantize_layer=quantizer, act_quantize_layer=quantizer)
        x = tensor(values / 3, True)
        (slope,) = paddle.grad(each(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert abs(model[0].weight.grad).max() > 0.01
    for actual, expected in zip(*map(gradients, models)):
        assert_close(actual, expected)


def test_the_users_hook_sees_the_gradient_of_the_result(every_way):
    x, seen = tensor([-9, 0.3], True), []
    y = Quantizer(IntGrid(3), Fixed(-2, 1.5))(x)
    y.register_hook(lambda gradient: seen.append(gradient.tolist()) or gradient * 2)
    y.backward(tensor([3, 4]))
    assert seen == [[3, 4]]
    assert_same(x.grad, [0, 8])


@each_setting
def test_the_result_may_be_changed_in_place(every_way, settings):
    site = paddle_qat.quantize(nn.Linear(1, 1), **settings).input_site
    twin, x, other = copy.deepcopy(site), *(tensor(np.linspace(-2, 2, 9), True) for _ in range(2))
    site(x).scale_(3).sum().backward()
    (twin(other) * 3).sum().backward()
    assert_same(x.grad, other.grad)
    assert_same(x.numpy(), other.numpy())
    assert_same(gradients(site), gradients(twin))


def test_an_input_that_changes_before_backward_gives_no_wrong_gradient(every_way):
    def gradient(factor):
        quantizer, x = Quantizer(IntGrid(3), Learned()), tensor(np.linspace(-2, 2, 9), True) * 1
        y = quantizer(x)
        x.scale_(factor)
        y.sum().backward()
        return gradients(quantizer)

    if every_way.NAME.startswith("fused"):
        with pytest.raises(Exception, match="changed in place after it was quantized"):
            gradient(5)
    else:
        assert_same(gradient(5), gradient(1))


@each_setting
@pytest.mark.parametrize(
    "layer", [conv, lambda: nn.Conv2DTranspose(4, 4, 3), lambda: nn.Linear(8, 8)]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_released_weight_changes_no_gradient(layer, settings, frozen, monkeypatch):
    model = paddle_qat.quantize(layer(), **settings)
    model.weight.stop_gradient = frozen
    model(images())
    twin, values = copy.deepcopy(model), images().numpy()
    results = []
    for each in (model, twin):
        x = tensor(values, True)
        (each(x).scale_(2) + each(x * 2)).square().sum().backward()
        results.append([x.grad.numpy(), *gradients(each)])
        monkeypatch.setattr(release, "_LEAST_SIZE", 1 << 60)
    for actual, expected in zip(*results):
        assert_same(actual, expected)


def test_a_released_weight_whose_output_gets_no_gradient():
    class DropsSecond(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, first, second):
            return first + second

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    for layer in (nn.Linear(8, 8), nn.Linear(8, 8, bias_attr=False), conv()):
        x = tensor(images().numpy(), True)
        DropsSecond.apply(x * 1, paddle_qat.quantize(layer)(x)).sum().backward()
        assert_same(x.grad, np.ones(x.shape))


@pytest.mark.parametrize("bits", [8, 4])
def test_neither_a_pass_nor_a_kept_loss_holds_a_copy_of_a_large_weight(bits):
    model, x = paddle_qat.quantize(nn.Linear(512, 512), weight_bits=bits), paddle.randn([1, 512])
    model(x).sum().backward()
    before, losses = allocated(), []
    for _ in range(3):
        losses.append(model(x).sum())
        assert allocated() - before < 512 * 512
        losses[-1].backward()
    assert allocated() - before < 512 * 512


@each_setting
def test_a_kept_loss_holds_no_activations(every_way, settings):
    x = paddle.randn([4096, 6])
    model = started(mlp(), x, **settings)
    model(x).sum().backward()
    before, loss = allocated(), model(x).sum()
    loss.backward()
    assert allocated() - before < 4096 * 4


@each_setting
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_first_step(settings, reentrant):
    def forward(m, x):
        if not m.recomputes:
            return m.block(m.first(x))
        return recompute(m.block, m.first(x), use_reentrant=reentrant, preserve_rng_state=False)

    x, model = paddle.randn([8, 6]), Net(forward, first=nn.Linear(6, 6), block=mlp())
    model.recomputes = False
    twin = copy.deepcopy(paddle_qat.quantize(model, x, **settings))
    model.recomputes = True
    for each in (model, twin):
        each(x).square().sum().backward()
    assert len(gradients(model)) == len(model.parameters())
    for actual, expected in zip(gradients(model), gradients(twin)):
        assert_close(actual, expected)
