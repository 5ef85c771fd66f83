"""The second run of a recomputed block repeats the first."""

import copy
import runpy

import paddle
import pytest
from helpers import assert_close, assert_state, batch_norm, conv, images, report, state_of
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_qat


class Running(nn.Layer):
    """A user's quantizer with state of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bound", paddle.ones([1]))

    def forward(self, x):
        if self.training:
            self.bound.set_value((self.bound + x.detach().abs().max()) / 2)
        step = self.bound / 7
        return x + ((x / step).round().clip(-7, 7) * step - x).detach()


class Repeats(nn.Layer):
    def __init__(self, with_norm):
        super().__init__()
        middle = batch_norm() if with_norm else nn.Tanh()
        self.stem, self.block = conv(), nn.Sequential(conv(), middle, nn.ReLU(), conv())
        self.run = None

    def forward(self, x):
        x = self.stem(x) * 10
        for _ in range(3):
            x = (self.run(self.block, x) if self.run else self.block(x)).sin() * 0.1
        return x


def reentrant(block, x):
    return recompute(block, x, preserve_rng_state=False)


RUNS = {
    "reentrant": reentrant,
    "with hooks": lambda f, x: recompute(f, x, preserve_rng_state=False, use_reentrant=False),
    "nested": lambda block, x: reentrant(lambda y: reentrant(block, y), x),
}
OPTIONS = {
    "traced": {"example_inputs": True},
    "target": {"example_inputs": True, "target": "onnxruntime"},
    "shared ranges": {"weight_bits": 4},
    "learned": {"example_inputs": True, "activation_bits": 4},
    "folded weights": {"example_inputs": True, "recipe": "tensorflow"},
    "paddle": {"recipe": "paddle"},
    "custom": {"act_quantize_layer": Running},
    "delay": {"quant_delay": 2},
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_block_that_runs_several_times_before_backward(options, run, kernel):
    settings = dict(OPTIONS[options])
    example = images() if settings.pop("example_inputs", False) else None
    plain = paddle_qat.quantize(Repeats(options == "folded weights"), example, **settings)
    saving, batches = copy.deepcopy(plain), [images(), images() * 3]
    saving.run = RUNS[run]
    for model in (plain, saving):
        sum(model(x).square().sum() for x in batches).backward()
    for own, again in zip(plain.parameters(), saving.parameters()):
        if own.grad is not None:
            assert_close(again.grad, own.grad, atol=1e-4 * max(own.grad.abs().max().item(), 1e-2))
    if options != "folded weights":  # Paddle itself updates a BatchNorm's statistics twice.
        assert_state(saving, state_of(plain))


def test_a_users_own_backward_is_no_recompute(tmp_path):
    script = tmp_path / "no_recompute" / "train.py"
    script.parent.mkdir()
    script.write_text("def backward(model, x):\n    model(x).sum().backward()\n")
    model = paddle_qat.quantize(conv())
    runpy.run_path(str(script))["backward"](model, images())
    assert not any(site["unseen"] for site in report(model, "sites"))
