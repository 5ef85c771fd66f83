"""Training on the route that the README teaches: quantize with a target, calibrate, train."""

import copy

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    relative_error,
)
from paddle import nn
from paddle.nn import functional as F

import paddle_qat
from paddle_qat._kernels import fused_kernel_for
from paddle_qat._runtime.modes import sites_of
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import Fixed, IntGrid, Quantizer
from paddle_qat.wrappers._operands import KernelMath


def calibrated(model, batches, target="onnxruntime", **settings):
    paddle_qat.quantize(model, batches[0], target=target, **settings)
    return paddle_qat.calibrate(model, batches)


def train(model, loss, steps, rate=1e-4):
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    model.train()
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.clear_grad()


def cnn():
    first, depthwise = conv(4, 6), conv(6, 6, groups=6)
    first.weight.set_value(first.weight * paddle.logspace(-1, 1, 6).reshape([6, 1, 1, 1]))
    layers = first, nn.ReLU(), depthwise, batch_norm(6), nn.ReLU(), conv(6, 9, groups=3)
    tail = batch_norm(9), nn.ReLU(), conv(9, 5), nn.AdaptiveAvgPool2D(1), nn.Flatten()
    return nn.Sequential(*layers, *tail, nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("delay", [None, 100], ids=["held", "live"])
def test_the_fused_route_gives_the_numbers_and_gradients_of_the_general_one(
    bits, delay, monkeypatch
):
    x = images(16)
    if fused_kernel_for(x) is None:
        pytest.skip("needs the fused kernel")
    model = calibrated(cnn(), [x], weight_bits=bits, freeze_bn_delay=delay).train()
    for site in sites_of(model):  # So that noise in the last bit moves no activation by a step.
        if site.info.role != "weight":
            site.quantizer.transform = lambda x: x
            site.quantizer.register_forward_post_hook(lambda *_: None)
    assert sum(site.repairs.gains is not None for site in sites_of(model)) > 2
    twin, results = copy.deepcopy(model), []
    for each in (model, twin):
        results.append(each(x))
        results[-1].square().mean().backward()
        monkeypatch.setattr(KernelMath, "fused_weight", lambda *_: None)
    assert_close(results[0].detach(), results[1].detach(), atol=1e-4)
    for own, other in zip(model.parameters(), twin.parameters()):
        if other.grad is not None:
            assert_close(own.grad, other.grad, atol=1e-3 * other.grad.abs().max().item() + 1e-6)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_training_pass_computes_what_evaluation_does(bits):
    x = images(16)
    model = calibrated(cnn(), [x], weight_bits=bits)
    wanted = model.eval()(x)
    assert relative_error(model.train()(x).detach(), wanted.detach()) < 0.02


def test_calibrated_ranges_do_not_move_until_the_values_really_change(kernel):
    x = paddle.rand([64, 4, 16, 16])
    model = calibrated(nn.Sequential(conv(), nn.ReLU(), conv()), [x])
    before = model.train()(x).detach(), model.eval()(x).detach()
    for one in x[:16].split(16):
        model.train()(one * 1.05)
    assert_same(model.train()(x).detach(), before[0])
    assert_same(model.eval()(x).detach(), before[1])
    for _ in range(40):
        model.train()(x[:4] * 2)
    assert relative_error(model.eval()(x).detach(), before[1]) > 3e-3


def test_a_checkpoint_without_the_calibrated_ends_rounds_with_its_own():
    x = paddle.rand([64, 6])
    source = mlp()
    model, other = (calibrated(copy.deepcopy(source), [x * size]).eval() for size in (1, 1.1))
    state = {key: value for key, value in other.state_dict().items() if "anchor" not in key}
    with pytest.warns(UserWarning, match="anchor"):
        model.set_state_dict(state)
    assert_close(model(x).detach(), other(x).detach())


def fitted_on_bright_inputs(target):
    """Its steps are fixed, so only a change of level or of the bias can move its outputs."""
    steps, x = Quantizer(IntGrid(4), Fixed(-0.8, 0.7)), paddle.rand([256, 16]) + 3
    model = nn.Sequential(nn.Linear(16, 4))
    paddle_qat.quantize(model, x, target=target, weight_quantize_layer=steps)
    return paddle_qat.calibrate(model, [x], adapt_weights=True).eval(), x


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_a_step_that_changes_no_level_leaves_the_outputs_where_they_are(target):
    model, x = fitted_on_bright_inputs(target)
    before = model(x).detach()
    model[0].weight.set_value(model[0].weight + 0.02)
    assert_close(model(x).detach(), before)
    assert_close(paddle.jit.to_static(model, full_graph=True)(x).detach(), before, atol=1e-4)


def test_the_held_correction_is_in_the_checkpoint_and_leaves_with_its_weights():
    (model, x), (other, _) = (fitted_on_bright_inputs(None) for _ in range(2))
    model[0].weight.set_value(model[0].weight + 0.02)
    paddle_qat.load_state_dict(other, model.state_dict())
    assert_close(other(x).detach(), model(x).detach())
    source = nn.Sequential(nn.Linear(16, 4))
    model.set_state_dict(source.state_dict())
    assert_close(model(x).mean(0).detach(), source(x).mean(0).detach(), atol=0.02)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_ranges_that_are_far_from_the_training_data_start_again(factor, bits):
    model = nn.Sequential(conv(), nn.ReLU(), conv())
    teacher, batches = copy.deepcopy(model), [paddle.rand([8, 4, 8, 8]) for _ in range(4)]
    right = calibrated(copy.deepcopy(model), batches, activation_bits=bits)
    calibrated(model, [x * factor for x in batches], activation_bits=bits)
    x, wanted = batches[0], teacher(batches[0]).detach()
    with no_warnings():
        train(right, lambda: F.mse_loss(right(x), wanted), 6)
    with pytest.warns(UserWarning, match="all ranges start again"):
        train(model, lambda: F.mse_loss(model(x), wanted), 6)
    errors = [relative_error(each.eval()(x).detach(), wanted) for each in (model, right)]
    assert errors[0] < 3 * errors[1]


def test_a_silent_first_batch_starts_nothing_again():
    batches = [paddle.rand([8, 6]) for _ in range(3)]
    model = calibrated(mlp(), batches).train()
    with no_warnings():
        for x in (batches[0] / 1000, *batches, *[batches[0] / 1000] * 4):
            model(x)


@pytest.mark.parametrize("size", [0.5, 300])
@pytest.mark.parametrize("slot", ["act_preprocess_layer", "weight_preprocess_layer"])
def test_calibrate_sets_alpha_unless_the_user_gave_one(slot, size):
    x, alphas = paddle.rand([512, 6]) * size, []
    for pact in (PACT, PACT(), PACT(20.0)):
        paddle.seed(0)
        model = calibrated(nn.Linear(6, 4), [x], None, **{slot: pact})
        alphas += [each.alpha.item() for each in model.sublayers() if isinstance(each, PACT)]
    peak = size if slot.startswith("act") else model.weight.abs().max().item()
    assert alphas == pytest.approx([peak, peak, 20], rel=0.15)


@pytest.mark.parametrize("traced", [False, True])
def test_a_model_whose_outputs_have_no_gradient_says_so(traced):
    model, x = Net(lambda m, x: m.body(x).detach(), body=mlp()), paddle.rand([4, 6])
    paddle_qat.quantize(model, x if traced else None)
    with no_warnings(), paddle.no_grad():
        model(x)
    with pytest.warns(UserWarning, match="nothing that has a gradient"):
        model(x)


def test_a_loss_that_reaches_no_parameter_is_named_and_passes_without_a_loss_are_not():
    model, x = paddle_qat.quantize(mlp()), paddle.rand([4, 6])
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    with no_warnings():
        for _ in range(4):
            model(x)
        for _ in range(30):
            model(x).sum().backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
    model = paddle_qat.quantize(mlp())
    with pytest.warns(UserWarning, match="no parameter of the model has a gradient"):
        train(model, lambda: model(x).argmax(1).astype("float32").sum(), 3)


@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_bits": 4}, {"weight_bits": 1}, {"recipe": "transformer", "weight_bits": 4}],
    ids=str,
)
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_sparse_table_keeps_its_sparse_gradient(settings, is_calibrated, kernel):
    table = nn.Embedding(50, 128, padding_idx=0, sparse=True)
    model = paddle_qat.quantize(nn.Sequential(table, nn.Linear(128, 2)), **settings)
    if is_calibrated:
        paddle_qat.calibrate(model, [paddle.arange(50)])
    ids = paddle.to_tensor([[3, 7, 3], [7, 49, 1]])
    with no_warnings():
        rows = table(ids)
    rows.sum().backward()
    assert table.weight.grad.is_selected_rows()
    assert_close(rows.detach(), table.eval()(ids).detach())
    before = table.weight.numpy()
    paddle.optimizer.SGD(1.0, parameters=[table.weight]).step()
    assert np.flatnonzero((table.weight.numpy() != before).any(1)).tolist() == [1, 3, 7, 49]


def test_a_table_that_cannot_stay_sparse_says_so():
    table = nn.Embedding(9, 4, sparse=True)
    paddle_qat.quantize(table, weight_preprocess_layer=PACT(1.0))
    with pytest.warns(UserWarning, match="dense despite sparse=True"):
        table(paddle.arange(3))


def test_distillation_weighs_a_detectors_boxes_by_their_scores():
    def forward(self, x):
        corner = self.boxes(x) * 50
        scores = F.sigmoid(self.scores(x) * 20).transpose([0, 2, 1])
        return paddle.concat([corner, corner + 30], 2), scores

    model, x = Net(forward, boxes=nn.Linear(6, 2), scores=nn.Linear(6, 1)), paddle.randn([1, 40, 6])
    distill, (boxes, scores) = paddle_qat.Distillation(model), model(x)
    assert distill((boxes, scores), x).item() == pytest.approx(0, abs=1e-5)
    order = scores[0, 0].argsort().tolist()
    moved = [
        boxes + 3 * (paddle.arange(40) == order[at]).astype("float32")[:, None] for at in (0, -1)
    ]
    unsure, sure = (distill((each, scores), x).item() for each in moved)
    assert sure == pytest.approx(0.1 / scores.square().sum().item(), rel=0.05)
    assert unsure < sure / 100


def test_distillation_gives_a_noisy_detector_its_boxes_back():
    """The student's logits are the best guess of the teacher's, which is too low for the best."""

    def forward(self, logits):
        return paddle.arange(4.0).tile([1, logits.shape[2], 1]) * 10, F.sigmoid(logits)

    model, logits = Net(forward), paddle.randn([1, 5, 4000]) * 2
    guess, distill = (logits + paddle.randn(logits.shape)) * 0.8, paddle_qat.Distillation(model)
    gain = paddle.create_parameter([1], "float32", default_initializer=nn.initializer.Constant(1))
    optimizer = paddle.optimizer.Adam(0.01, parameters=[gain])
    for _ in range(40):
        distill(model(guess * gain - 5), logits - 5).backward()
        optimizer.step()
        optimizer.clear_grad()
    wanted, before, after = ((y > 5).sum().item() for y in (logits, guess, guess * gain))
    assert abs(after - wanted) < (wanted - before) / 2


def test_distillation_takes_each_score_of_a_mask_as_a_choice_of_two():
    model, x = nn.Sigmoid(), paddle.randn([2, 1, 6, 6])
    wanted, given = (model(x).numpy() * share for share in (1, 0.5))
    both = [p * np.log(p / q) for p, q in ((wanted, given), (1 - wanted, 1 - given))]
    loss = paddle_qat.Distillation(model)(model(x) * 0.5, x).item()
    assert loss == pytest.approx(np.sum(both) / wanted.sum(), rel=1e-3)
