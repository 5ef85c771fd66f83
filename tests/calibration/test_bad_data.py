"""Odd batches, sorted data, averages of checkpoints, interruptions and threads."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import Net, assert_close, conv, no_warnings, relative_error, state_of, tensor
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import paddle_qat
from paddle_qat._calibration import sample
from paddle_qat._finetuning.descent import Descent

SIZES = np.logspace(-2, 2, 16).astype("float32")


class TwoInputs(Net):
    def forward(self, x, other):
        return self.function(self, x, other)


def perceptron(sizes=1):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    model[0].weight.set_value(model[0].weight.numpy() / np.reshape(sizes, (-1, 1)).astype("f4"))
    return model.eval()


def features(count, sizes=1):
    return [tensor(np.random.randn(32, 16) * sizes) for _ in range(count)]


def aimed(model, x, **settings):
    return paddle_qat.quantize(copy.deepcopy(model), x, target="onnxruntime", **settings)


@pytest.mark.parametrize("factor", [255, 1e4, np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 5])
def test_a_batch_that_is_left_out_takes_no_part_in_anything(position, factor, tmp_path):
    model, batches = perceptron(SIZES), features(8, SIZES)
    clean = paddle_qat.calibrate(aimed(model, batches[0]), batches)
    spoilt = aimed(model, batches[0])
    batches.insert(position, batches[0] * factor)
    with pytest.warns(UserWarning, match=rf"left out \(number {position}\)"):
        paddle_qat.calibrate(spoilt, batches)
    for key, values in state_of(clean).items():
        assert_close(state_of(spoilt)[key], values)
    result = paddle_qat.export(spoilt, tmp_path / "m.onnx", [InputSpec([None, 16])])
    assert result.quantization_error < 0.05


def test_a_mask_of_infinities_is_no_bad_batch():
    model = TwoInputs(lambda m, x, mask: F.softmax(m.fc(x) + mask), fc=nn.Linear(16, 4))
    batches = [(x, tensor([0, 0, 0, -np.inf])) for x in features(4)]
    with no_warnings():
        paddle_qat.calibrate(aimed(model, batches[0]), batches)


@pytest.mark.parametrize("step", [paddle_qat.calibrate, paddle_qat.finetune])
def test_sorted_data_is_sampled_from_end_to_end(step, monkeypatch):
    monkeypatch.setattr(sample, "MOST_BYTES", 20_000)
    model, x = perceptron(), paddle.randn([256, 16]) * 5
    batches = [paddle.randn([2, 16]) * (1 if index < 510 else 5) for index in range(600)]
    quantized = aimed(model, x)
    step(quantized, batches, **({"steps": 1} if step is paddle_qat.finetune else {}))
    assert relative_error(quantized(x), model(x)) < 0.06


def test_a_site_that_met_one_token_stays_float_and_is_named(tmp_path):
    def forward(self, x, rows):
        return paddle.concat([self.usual(x), self.rare(paddle.gather(x, rows))])

    model = TwoInputs(forward, usual=perceptron(), rare=perceptron())
    batches = [(x, paddle.arange(int(index == 0))) for index, x in enumerate(features(8))]
    quantized, call = aimed(model, batches[0]), (batches[0][0], paddle.arange(32))
    with pytest.warns(UserWarning, match="no range for .*rare.*only a few values"):
        paddle_qat.calibrate(quantized, batches)
    assert relative_error(quantized(*call), model(*call)) < 0.03
    result = paddle_qat.export(quantized, tmp_path / "m.onnx", list(call))
    assert "the input of 'rare.0'" in result.float_sites


@pytest.mark.parametrize("settings", [{}, {"weight_bits": 4}], ids=str)
def test_an_average_that_began_before_calibrate_computes_as_the_calibrated_model(settings):
    model, (x, *batches) = perceptron(SIZES), features(6, SIZES)
    quantized = aimed(model, x, **settings)
    start = state_of(quantized)
    wanted = paddle_qat.calibrate(quantized, batches)(x)
    now = state_of(quantized)
    quantized.set_state_dict({key: 0.6 * start[key] + 0.4 * now[key] for key in now})
    assert relative_error(quantized(x), wanted) < 0.01


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_set_state_dict_keeps_rounding_offsets_only_with_their_own_weights():
    batches, other = features(4), perceptron().state_dict()
    model = paddle_qat.calibrate(aimed(perceptron(), batches[0], weight_bits=4), batches)
    twin, own, before = copy.deepcopy(model), state_of(model), model(batches[0])
    model.set_state_dict(other)
    paddle_qat.load_state_dict(twin, other)
    assert_close(model(batches[0]), twin(batches[0]))
    model.set_state_dict(own)
    assert_close(model(batches[0]), before)


def test_ctrl_c_in_a_backward_pass_keeps_what_finetune_has_gained(monkeypatch):
    class Interrupted(paddle.autograd.PyLayer):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            raise KeyboardInterrupt

    step = Descent.step
    monkeypatch.setattr(Descent, "step", lambda self, loss: step(self, Interrupted.apply(loss)))
    mixing = paddle.randn([4, 16])
    batches = [paddle.randn([32, 4]) @ mixing for _ in range(4)]
    with pytest.raises(KeyboardInterrupt, match="best state"):
        paddle_qat.finetune(aimed(perceptron(), batches[0], weight_bits=4), batches, steps=4)


def test_calibrate_says_in_one_line_how_far_the_model_is(capsys):
    model, (x, *batches) = perceptron(), features(21)
    quantized = paddle_qat.calibrate(aimed(model, x), batches)
    (line,) = capsys.readouterr().err.splitlines()
    error = (quantized(x) - model(x)).square().mean().sqrt() / model(x).std()
    assert float(line.partition("error is ")[2].partition("%")[0]) == pytest.approx(
        100 * error.item(), rel=0.3
    )


def warps_and_calibrates_in_threads():
    from concurrent.futures import ThreadPoolExecutor

    def forward(self, frame):
        return self.out(F.grid_sample(frame, self.flow(frame).transpose([0, 2, 3, 1]).tanh()))

    batches = [paddle.rand([2, 4, 8, 8]) for _ in range(3)]
    models = [aimed(Net(forward, flow=nn.Conv2D(4, 2, 1), out=conv()), batches[0]) for _ in "ab"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(paddle_qat.calibrate, models, [batches] * 2))
        list(pool.map(lambda model: paddle_qat.finetune(model, batches, steps=2), models))
    assert paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static


def test_grid_sample_and_two_threads_do_not_crash_the_process():
    folders = [str(Path(__file__).parents[depth]) for depth in (0, 1)]
    code = "import sys; sys.path += sys.argv[1:]; import test_bad_data as m"
    command = [sys.executable, "-c", f"{code}; m.warps_and_calibrates_in_threads()", *folders]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
