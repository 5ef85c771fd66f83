import onnx
import paddle
import pytest
from helpers import Net, conv, images, relative_error
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from target_models import session_of

import paddle_qat


def everything(m, x):
    first, second = F.hardswish(m.a(x)).split(2, 1)
    y = F.gelu(m.last(first)) + F.gelu(m.both(second), approximate=True)
    y = F.interpolate(F.avg_pool2d(y, 2), scale_factor=2, mode="bilinear")
    y = paddle.static.nn.cond(y.max() > 0, lambda: F.hardswish(y).mean(1), lambda: y.min(1))
    return m.head(y) + y.sum([1, 2], keepdim=True)


@pytest.mark.parametrize("opset", range(13, 22))
def test_each_opset_computes_the_model(opset, tmp_path):
    x, norms = images(8), {"last": nn.LayerNorm(8), "both": nn.LayerNorm([8, 8])}
    model = Net(everything, a=conv(), head=nn.Linear(8, 3), **norms)
    paddle_qat.calibrate(paddle_qat.quantize(model, weight_bits=4), [x]).eval()
    paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([None, 4, 8, 8])], opset=opset)
    file = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert [(each.domain, each.version) for each in file.opset_import] == [("", opset)]
    assert file.ir_version <= (7 if opset < 15 else 8 if opset < 19 else 10)
    actual = session_of(tmp_path / "m.onnx").run(None, {"x": x.numpy()})[0]
    assert relative_error(actual, model(x)) < 5e-3


def sampled(y):
    return F.grid_sample(y, y[:, :2].transpose([0, 2, 3, 1]).tanh())


@pytest.mark.parametrize(
    ("function", "options", "op", "least"),
    [
        (sampled, {}, "GridSample", 16),
        (paddle.tril, {}, "Trilu", 14),
        (lambda y: F.pad(y, [1, 1, 1, 1], "circular"), {}, "Pad", 19),
        (paddle.neg, {"activation_bits": 12}, "QuantizeLinear", 21),
    ],
)
def test_what_an_opset_cannot_hold_is_named(function, options, op, least, tmp_path):
    x = images()
    model = paddle_qat.quantize(Net(lambda m, x: function(m.a(x)), a=conv()), **options)
    paddle_qat.calibrate(model, [x])
    with pytest.raises(ValueError, match=f"{op}: it needs opset {least}"):
        paddle_qat.export(model, tmp_path / "m.onnx", [x], opset=least - 1)
    assert not list(tmp_path.iterdir())
    assert (
        paddle_qat.export(model, tmp_path / "m.onnx", [x], opset=least).relative_difference < 0.02
    )


@pytest.mark.parametrize(
    ("name", "opset", "message"),
    [("m.onnx", 12, "13 to 21"), ("m.onnx", 22, "13 to 21"), ("m", 17, "is for ONNX files")],
)
def test_a_wrong_opset_is_refused(name, opset, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        paddle_qat.export(conv(), tmp_path / name, [images()], opset=opset)
