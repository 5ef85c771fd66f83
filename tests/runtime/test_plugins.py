import numpy as np
import paddle
import pytest
from helpers import (
    Gain,
    Spy,
    assert_close,
    assert_same,
    assert_state,
    decoder,
    images,
    mlp,
    no_warnings,
    state_of,
    structure_of,
    train,
)
from paddle import nn

import paddle_qat
from paddle_qat import ImperativeQuantAware
from paddle_qat.quantizers import IntGrid, Learned, Quantizer

SLOTS = [
    "weight_preprocess_layer",
    "act_preprocess_layer",
    "weight_quantize_layer",
    "act_quantize_layer",
]


class LearnedStep(Gain):
    def forward(self, x):
        steps = x * self.gain * 64
        return (steps + (steps.round() - steps).detach()) / (self.gain * 64)


def gains(model):
    return [p for name, p in model.named_parameters() if name.endswith("gain")]


@pytest.mark.parametrize("slot", SLOTS)
@pytest.mark.parametrize(
    ("build", "size", "layers"), [(paddle.vision.models.LeNet, 28, 5), (decoder, 8, 2)]
)
def test_each_slot_trains(slot, build, size, layers):
    plugin = LearnedStep if "quantize" in slot else Gain
    model = ImperativeQuantAware(**{slot: plugin}).quantize(build())
    losses = train(model, images(16, 1, size), paddle.randint(0, 10, [16]), 12)
    assert losses[-1] < losses[0] * 0.6
    assert len(gains(model)) == layers
    assert all(gain.item() != 1 for gain in gains(model))
    assert sum(key.endswith("gain") for key in model.state_dict()) == layers


def one_instance_for_all():
    instance = Gain()
    return lambda: instance


@pytest.mark.parametrize("make_spec", [lambda: Gain, Gain, one_instance_for_all])
def test_each_site_has_its_own_instance(make_spec):
    model = paddle_qat.quantize(mlp(), **dict.fromkeys(SLOTS, make_spec()))
    assert len({gain.name for gain in gains(model)}) == 8


def test_preprocess_runs_first_and_a_custom_quantizer_replaces_ours():
    layer, x = nn.Linear(3, 2), paddle.randn([4, 3])
    paddle_qat.quantize(
        layer,
        weight_bits=2,
        weight_preprocess_layer=Gain(2),
        act_preprocess_layer=Gain(3),
        weight_quantize_layer=Spy,
        act_quantize_layer=Spy,
    )
    assert_close(layer(x).numpy(), 6 * x.numpy() @ layer.weight.numpy())
    assert_same(layer.weight_site.quantizer.seen, [2 * layer.weight.numpy()])
    assert_same(layer.input_site.quantizer.seen, [3 * x.numpy()])


def test_a_plugin_learns_its_site():
    class Curious(Spy):
        def bind_site(self, site):
            self.seen.append(
                (site.layer, site.role, site.bits, site.weight_shape, site.channel_axis)
            )

    model = paddle_qat.quantize(
        decoder(), weight_bits=3, weight_quantize_layer=Curious, act_preprocess_layer=Curious
    )
    assert model[0].weight_site.quantizer.seen == [("0", "weight", 3, (1, 3, 3, 3), 1)]
    assert model[3].input_site.preprocess.seen == [("3", "input", 8, (867, 10), -1)]


def test_per_channel_parameters_exist_before_the_first_call():
    spec = Quantizer(IntGrid(4), Learned(), per_channel=True)
    model = paddle_qat.quantize(mlp(), weight_quantize_layer=spec, act_quantize_layer=spec)
    shapes = [p.shape for name, p in model.named_parameters() if name.endswith("stretch")]
    assert shapes == [[1, 8], [1, 6], [1, 3], [1, 8]]
    assert model(paddle.randn([2, 5, 6])).shape == [2, 5, 3]


@pytest.mark.parametrize("with_examples", [False, True])
def test_a_failing_constructor_leaves_the_model_as_it_was(with_examples):
    built = []

    def second_fails():
        built.append(None)
        if len(built) == 2:
            raise OSError("no such table")
        return Gain()

    model, x = mlp(), paddle.randn([2, 6])
    before = structure_of(model), state_of(model), model(x).numpy()
    with pytest.raises(OSError, match=r"no such table\n.*act_preprocess_layer for the \w+ of"):
        paddle_qat.quantize(model, x if with_examples else None, act_preprocess_layer=second_fails)
    assert structure_of(model) == before[0]
    assert_state(model, before[1])
    assert_same(model(x).numpy(), before[2])


@pytest.mark.parametrize("slot", SLOTS)
@pytest.mark.parametrize(
    ("result", "error"), [(lambda x: x.flatten(), ValueError), (lambda x: (x, 1), TypeError)]
)
def test_a_wrong_result_names_the_plugin(slot, result, error):
    class Wrong(nn.Layer):
        def forward(self, x):
            return result(x)

    model = paddle_qat.quantize(mlp(), **{slot: Wrong})
    with pytest.raises(error, match=r"Wrong on the \w+ of '0'"):
        model(paddle.randn([2, 6]))
    assert model[0].weight is model[0]._parameters["weight"]


def test_a_plugin_that_makes_nan_gets_one_warning():
    class Soft(Gain):
        def forward(self, x):
            return (x.clip(1, 1) - self.gain) / (self.gain - self.gain)

    model = paddle_qat.quantize(mlp(), act_quantize_layer=Soft)
    with pytest.warns(RuntimeWarning, match="Soft on the input of '0'") as caught:
        for _ in range(3):
            model(paddle.randn([2, 6]))
    assert len(caught) == 1


def test_nan_in_the_data_is_not_blamed_on_a_plugin():
    layer = paddle_qat.quantize(nn.Linear(2, 2), act_quantize_layer=Gain)
    with no_warnings():
        assert np.isnan(layer(paddle.full([1, 2], np.nan)).numpy()).all()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("PACT", "must be a paddle.nn.Layer class"),
        (int, "must be a paddle.nn.Layer class"),
        (nn.Linear, "without arguments"),
        (lambda: 3, "must return a paddle.nn.Layer"),
    ],
)
def test_bad_plugins_are_named(spec, words):
    with pytest.raises(TypeError, match=f"act_quantize_layer.*{words}"):
        paddle_qat.quantize(mlp(), act_quantize_layer=spec)
