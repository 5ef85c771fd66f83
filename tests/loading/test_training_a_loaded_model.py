"""In ``train()`` mode, a loaded model stops in front of an ending that has no gradient."""

import copy

import numpy as np
import paddle
import pytest
from helpers import Net, assert_close, conv, images, no_warnings
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import paddle_qat
from paddle_qat import load_inference_model

SPEC = [InputSpec([None, 4, 8, 8], name="image")]


def loaded(model, folder, spec=SPEC):
    traced = paddle.jit.to_static(copy.deepcopy(model).eval(), spec, full_graph=True, backend=None)
    paddle.jit.save(traced, str(folder / "inference"))
    return load_inference_model(folder)


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.sides, self.classes = conv(), nn.Conv2D(4, 12, 1), nn.Conv2D(4, 2, 1)
        self.mean = nn.Linear(3, 1, bias_attr=False)
        self.mean.weight.set_value(paddle.arange(3.0).reshape([3, 1]))
        centres = np.indices((8, 8), "float32").reshape(2, 64).T + 0.5
        self.centres = self.create_parameter(
            [64, 2], default_initializer=nn.initializer.Assign(centres)
        )
        self.strides = self.create_parameter(
            [64, 1], default_initializer=nn.initializer.Constant(8)
        )

    def head(self, image, scale_factor):
        x = F.relu(self.body(image))
        shares = F.softmax(self.sides(x).transpose([0, 2, 3, 1]).reshape([-1, 64, 4, 3]))
        before, after = self.mean(shares).squeeze(-1).split(2, -1)
        boxes = paddle.concat([self.centres - before, self.centres + after], -1) * self.strides
        return boxes / scale_factor.tile([1, 2]).unsqueeze(1), F.sigmoid(self.classes(x)).flatten(2)

    def forward(self, image, scale_factor):
        boxes, scores = self.head(image, scale_factor)
        return paddle.vision.ops.matrix_nms(boxes, scores, 0.3, 0.3, 20, 10, background_label=-1)[
            :2
        ]


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_a_detector_trains_on_its_boxes_and_scores(target, tmp_path):
    source, inputs = Detector(), (images(), paddle.full([4, 2], 0.5))
    model = loaded(source, tmp_path, [*SPEC, InputSpec([None, 2], name="scale_factor")])
    trainable = [p for p in model.parameters() if not p.stop_gradient]
    assert len(trainable) == 6
    for output, expected in zip(model.train()(*inputs), source.head(*inputs)):
        assert_close(output, expected, atol=1e-4)
    paddle_qat.calibrate(paddle_qat.quantize(model, inputs, target=target), [inputs])
    optimizer, losses = paddle.optimizer.Adam(0.03, parameters=model.parameters()), []
    with no_warnings():
        for _ in range(10):
            boxes, scores = model(*inputs)
            losses.append((boxes[..., 2] - boxes[..., 0]).mean() / 32 + (1 - scores).mean())
            losses[-1].backward()
            assert all(p.grad.abs().max() > 0 for p in trainable)
            optimizer.step()
            optimizer.clear_grad()
    assert losses[-1] < 0.8 * losses[0]
    rows, counts = model.eval()(*inputs)
    assert (rows.shape[1], counts.sum().item()) == (6, rows.shape[0])


def queries(m, x):
    """As in DETR: a top-k that a layer follows, and one at the end."""
    tokens = m.conv(x).flatten(2).transpose([0, 2, 1])
    chosen = tokens.take_along_axis(tokens.max(-1).topk(9)[1].unsqueeze(-1), 1)
    return m.linear(chosen), m.linear(chosen.tanh()).mean(-1)


def best_queries(m, x):
    boxes, scores = queries(m, x)
    values, places = scores.topk(3)
    return paddle.concat([values.unsqueeze(-1), boxes.take_along_axis(places.unsqueeze(-1), 1)], -1)


@pytest.mark.parametrize(
    ("forward", "in_training"),
    [
        (lambda m, x: m.conv(x).argmax(1).astype("int32"), lambda m, x: [m.conv(x)]),
        (lambda m, x: m.conv(x).topk(2), lambda m, x: [m.conv(x)]),
        (lambda m, x: m.conv(x) * x.argmax(1, True).astype("float32"), None),
        (best_queries, lambda m, x: queries(m, x)[::-1]),
        (queries, None),
    ],
)
def test_what_goes_into_the_ending(forward, in_training, tmp_path):
    source, x = Net(forward, conv=conv(), linear=nn.Linear(4, 4)), images()
    model = loaded(source, tmp_path)
    for mode, function in ((model.train, in_training or forward), (model.eval, forward)):
        mode()
        outputs, expected = (paddle.utils.flatten(y) for y in (model(x), function(source, x)))
        assert len(outputs) == len(expected)
        for output, wanted in zip(outputs, expected):
            assert_close(output, wanted, atol=1e-5)
