"""Detectors' last ops, and control flow, against eager Paddle."""

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from helpers import conv, images
from onnx_parity import BATCH, IMAGE, cases, check, run_onnx, to_onnx
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from paddle.vision import ops

import paddle_qat
from paddle_qat._export import check as export_check


def as_boxes(x):
    corners = F.sigmoid(x) * 6
    return paddle.concat([corners[..., :2], corners[..., :2] + corners[..., 2:] + 1], axis=-1)


def suppressed(boxes, scores, threshold=0.3, top=-1, keep=-1, normalized=True, background=-1):
    settings = threshold, top, keep, 0.4, normalized, 1.0, background
    return paddle._C_ops.multiclass_nms3(as_boxes(boxes), F.sigmoid(scores), None, *settings)


@pytest.mark.parametrize(
    "options",
    [
        *({}, {"top": 9}, {"keep": 7}, {"top": 99, "keep": 999}),
        {"normalized": False, "background": 1},
        {"threshold": 0.95, "top": 2, "keep": 5, "background": 0},  # Most boxes pass nowhere.
    ],
    ids=str,
)
def test_multiclass_nms(options):
    check(lambda b, s: suppressed(b, s, **options), [BATCH, (30, 17), 4], [BATCH, 3, (30, 17)])


@pytest.mark.parametrize("passing", [0, 3])
def test_nms_sorts_only_the_scores_that_pass_the_threshold(passing):
    model = to_onnx(lambda b, s: suppressed(b, s, top=100, keep=50), [1, 500, 4], [1, 4, 500])
    sorts = [node.input[0] for node in model.graph.node if node.op_type == "TopK"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorts))
    scores = np.full([1, 4, 500], -9, "float32")
    scores[0, range(passing), range(100, 100 + passing)] = 2
    rows, numbers, counts, *inputs = run_onnx(model, [np.zeros([1, 500, 4], "float32"), scores])
    assert len(rows) == counts.item() == passing
    assert numbers.ravel().tolist() == [*range(100, 100 + passing)]
    assert [x.size for x in inputs] == [4 * (1 + passing)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_gaussian": True, "background_label": -1},
        {"normalized": False, "nms_top_k": 6, "keep_top_k": 8},
    ],
    ids=str,
)
def test_matrix_nms(options):
    def suppress(boxes, scores):
        settings = {"nms_top_k": -1, "keep_top_k": -1, "return_index": True} | options
        return ops.matrix_nms(as_boxes(boxes), F.sigmoid(scores), 0.3, 0.2, **settings)

    check(suppress, [BATCH, (30, 17), 4], [BATCH, 3, (30, 17)], tolerance=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"clip_bbox": False, "scale_x_y": 1.1}, {"iou_aware": True}], ids=str
)
def test_yolo_box(options):
    def decode(x, sizes):
        sizes = (sizes.abs() * 50 + 100).astype("int32")
        return ops.yolo_box(x, sizes, [10, 13, 16, 30], 3, 0.4, 8, **options)

    channels = 18 if options.get("iou_aware") else 16
    check(decode, [BATCH, channels, (4, 5), (6, 3)], [BATCH, 2], tolerance=1e-3)


@pytest.mark.parametrize(("aligned", "ratio"), [(True, -1), (False, 2)])
def test_roi_align(aligned, ratio):
    def pool(x, boxes):
        counts = paddle.to_tensor([2, 0, 3], "int32")
        return ops.roi_align(x, as_boxes(boxes), counts, (2, 3), 0.7, ratio, aligned)

    check(pool, [3, 2, (8, 9), 7], [5, 4], tolerance=1e-4)


@pytest.mark.parametrize(("stride", "groups", "has_mask"), [(1, 1, False), (2, 2, True)])
def test_deformable_convolution(stride, groups, has_mask):
    def deform(x, weight, offsets, mask):
        settings = stride, 1, 1, groups, groups, mask if has_mask else None
        return ops.deform_conv2d(x, offsets, weight, None, *settings)

    out = [6 // stride, (7 if stride == 1 else 4)]
    shapes = [BATCH, 4, 6, 6], [6, 4 // groups, 3, 2], [BATCH, 12 * groups, *out]
    check(deform, *shapes, [BATCH, 6 * groups, *out], tolerance=1e-3)


def rows():
    return paddle.to_tensor([2, 0, 2])


@cases(
    {
        "nms": (lambda x: ops.nms(as_boxes(x), 0.3), [(20, 9), 4]),
        "nms by score": (lambda x, s: ops.nms(as_boxes(x), 0.3, s), [(20, 9), 4], [(20, 9)]),
        "scatter": (lambda x, y: paddle.scatter(x, rows()[:2], y), [4, BATCH], [2, BATCH]),
        "scatter sums": (lambda x, y: paddle.scatter(x, rows(), y, False), [4, 2], [3, 2]),
        "put": (lambda x, y: x.put_along_axis(y.argmax(1, keepdim=True), 9.0, 1), [3, 5], [3, 5]),
        "put sums": (lambda x, y: x.put_along_axis(rows()[None], y, 1, "add"), [2, 5], [2, 3]),
        "fold": (lambda x: F.fold(x, [4, 5], 2, 1, 1), [2, 8, 30]),
        "logit": (lambda x: paddle.logit(x * 0.2 + 0.5, 0.01), [BATCH, 9]),
        "atan2": (lambda y, x: paddle.atan2(y.round(), x.round()), [BATCH, 40], [BATCH, 40]),
        "pool indices": (lambda x: F.max_pool2d(x, 3, 2, 1, return_mask=True), IMAGE),
        "short order": (lambda x: x.transpose([1, 0]).reshape([3, -1]), [2, 3, 4]),
    }
)
def test_op(case):
    check(*case)


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.inner = conv(), conv()

    def forward(self, x):
        x = self.first(x)
        if x.shape[0] > 2:
            x = self.inner(x) + x
        while x.abs().max() > 0.5:
            x = x * 0.5 if x.sum() > 0 else x * 0.6
        return x, None


def test_if_and_while():
    class Whole(Branching):
        def forward(self, x):
            return super().forward(x)[0]

    check(Whole(), IMAGE, tolerance=1e-4)


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("skipped", [[], ["inner"]])
def test_quantized_layers_around_and_inside_control_flow(target, skipped, tmp_path):
    spec, x = [InputSpec([None, 4, 8, 8])], images()
    rules = [paddle_qat.Rule(name, skip=True) for name in skipped]
    model = paddle_qat.quantize(Branching(), x, rules=rules, target=target)
    result = paddle_qat.export(
        paddle_qat.calibrate(model, [x]), tmp_path / "m.onnx", spec, signed_weights=False
    )
    assert {*result.integer_layers, *result.float_layers} == {"first", "inner"}
    assert not result.float_sites
    if target:
        assert result.float_layers == skipped
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for batch in (x, x[:1]):
        (shipped,) = session.run(None, {"x": batch.numpy()})
        assert np.mean(np.abs(shipped - model.eval()(batch)[0].numpy()) < 1e-4) > 0.95


class Refining(nn.Layer):
    def __init__(self):
        super().__init__()
        self.step = conv()

    def forward(self, x, turns):
        turn = paddle.zeros([], "int64")
        while turn < turns:
            x, turn = self.step(x).tanh(), turn + 1
        return x


def test_a_quantized_layer_inside_a_loop(tmp_path):
    x, turns = images(), paddle.to_tensor(3)
    model = paddle_qat.calibrate(paddle_qat.quantize(Refining()), [(x, turns)]).eval()
    paddle_qat.export(model, tmp_path / "m.onnx", [x, turns], signed_weights=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for count in (1, 2):
        (shipped,) = session.run(None, {"x": x.numpy(), "turns": np.array(count)})
        expected = model(x, paddle.to_tensor(count)).numpy()
        assert np.mean(np.abs(shipped - expected) < 1e-4) > 0.95


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(conv(), nn.Hardswish()), conv(4, 7)

    def forward(self, inputs):
        y = self.head(self.body(inputs["image"])).flatten(2)
        found, _, counts = suppressed(y[:, :4].transpose([0, 2, 1]), y[:, 4:], keep=20)
        return {"bbox": found, "bbox_num": counts, "masks": None}


@pytest.mark.parametrize("name", ["m.onnx", "m"])
@pytest.mark.filterwarnings("ignore:paddle.inference")
def test_a_whole_detector(name, tmp_path):
    inputs = {"image": images()}
    model = paddle_qat.quantize(Detector(), (inputs,), target="onnxruntime")
    paddle_qat.calibrate(model, [(inputs,)])
    result = paddle_qat.export(model, tmp_path / name, [{"image": InputSpec([None, 4, 8, 8])}])
    assert result.relative_difference < 0.5
    assert len(result.integer_layers) == (2 if name == "m.onnx" else 0)


class NearTies(nn.Layer):
    def __init__(self, choose):
        super().__init__()
        self.conv, self.choose = conv(), choose

    def forward(self, x):
        y = self.conv(x)
        return self.choose(y, (y.exp() * (-y).exp()).flatten(2))  # All 1, but for rounding.


@pytest.mark.parametrize(
    "choose",
    [
        lambda y, scores: paddle.argmax(scores, 1),
        lambda y, scores: suppressed(y.flatten(2).transpose([0, 2, 1]), scores * 9 - 9, keep=9)[0],
    ],
)
def test_a_choice_between_scores_that_all_but_tie_is_no_fault(choose, tmp_path):
    assert paddle_qat.export(NearTies(choose), tmp_path / "m.onnx", [images()]).difference > 0.1


def test_scores_that_differ_before_a_choice_are_a_fault(tmp_path):
    model = NearTies(lambda y, scores: paddle.argmax(y if paddle.in_dynamic_mode() else -y, 1))
    with pytest.raises(export_check.ExportMismatchError, match="they part before argmax"):
        paddle_qat.export(model, tmp_path / "m.onnx", [images()])


def test_detections_may_come_in_another_order_but_must_be_the_same_ones():
    found = np.random.rand(40, 6).astype("float32")
    export_check._check_rows([found[::-1]], [found[:-2]], 1e-3)
    for wrong in (found + np.float32([0, 0, 0.1, 0, 0, 0]), found[:20], found[:0]):
        with pytest.raises(export_check.ExportMismatchError, match="no match"):
            export_check._check_rows([wrong], [found], 1e-3)
