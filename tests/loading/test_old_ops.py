"""Each op of Paddle 1 and 2 loads as Paddle Inference runs it, whichever attributes it has."""

import itertools

import numpy as np
import paddle
import pytest
from old_programs import in_paddle_inference, write

from paddle_qat import load_inference_model

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


X, C = floats(2, 4, 6, 7), floats(4)
SQUARE, ROWS, POSITIVE = floats(2, 4, 6, 6), floats(5, 8), np.abs(X) + 0.1
CASES = {}


def case(op, x=X, given="X", results="Out", saved=None, fed=None, hidden="", **attributes):
    """An attribute that is a tuple makes a case for each of its values. ``None`` leaves it out."""
    choices = [value if isinstance(value, tuple) else (value,) for value in attributes.values()]
    for values in itertools.product(*choices):
        chosen = {key: value for key, value in zip(attributes, values) if value is not None}
        name = f"{op}-{len(CASES)}-{'-'.join(f'{k}={v}' for k, v in chosen.items())}"
        feeds = ({given: x} if given else {}) | (fed or {})
        CASES[name] = op, feeds, saved or {}, results.split(), hidden.split(), chosen


BOTH = False, True
for name in ["mean", "sum", "max", "min", "prod"]:
    case(f"reduce_{name}", floats(2, 3, 2), dim=([0], [-1, 1]), reduce_all=BOTH, keep_dim=BOTH)
case("reduce_mean")
case("reduce_any", X > 2, dim=[0], reduce_all=BOTH)
case("logsumexp", axis=[1], reduce_all=BOTH, keepdim=False)
case("frobenius_norm", dim=[1, 2], reduce_all=BOTH, keep_dim=False)
case("p_norm", axis=1, porder=2.0, keepdim=BOTH, asvector=(None, True))
case("norm", hidden="Norm", axis=1, epsilon=1e-10)
case("mean")
for name in ["add", "sub", "mul", "div", "max", "min", "pow"]:
    case(f"elementwise_{name}", POSITIVE, saved={"Y": C}, axis=1)
    case(f"elementwise_{name}", POSITIVE, fed={"Y": floats(2, 4)}, axis=0)
    case(f"elementwise_{name}", POSITIVE, fed={"Y": floats(7)}, axis=(None, -1))
case("elementwise_add", SQUARE, saved={"Y": floats(6)}, axis=(2, 3))
case("elementwise_mul", C, fed={"Y": X}, axis=1)
case("elementwise_mul", fed={"Y": floats(2, 4, 1, 1)}, axis=0)
case("elementwise_add", fed={"Y": floats(4, 1)}, axis=1)
for name in ("floordiv", "mod"):
    case(f"elementwise_{name}", ints(7, -7, 5), fed={"Y": ints(2, 2, 3)}, axis=-1)
case("greater_than", fed={"Y": floats(7)}, axis=(None, -1))
ACTIVATIONS = """relu relu6 sigmoid tanh hard_swish hard_sigmoid swish leaky_relu elu gelu softplus
softsign mish silu selu brelu stanh softshrink thresholded_relu exp abs square floor round sign
logsigmoid tanh_shrink hard_shrink"""
for name in ACTIVATIONS.split():
    case(name, 4 * X)
case("relu6", 4 * X, threshold=(6.0, 3.0))
case("swish", beta=(1.0, 1.7))
case("hard_swish", 4 * X, threshold=(6.0, 4.0), scale=(6.0, 5.0), offset=(3.0, 2.0))
case("hard_sigmoid", 4 * X, slope=0.3, offset=0.4)
case("leaky_relu", alpha=0.2)
case("gelu", approximate=True)
case("brelu", t_min=-0.5, t_max=0.5)
case("pow", POSITIVE, factor=1.5)
case("clip", min=-0.5, max=0.7)
case("scale", scale=2.0, bias=1.0, bias_after_scale=(None, False))
case("scale", saved={"ScaleTensor": floats(1)}, scale=2.0, bias=1.0)
case("prelu", saved={"Alpha": C}, mode="channel")
case("prelu", saved={"Alpha": floats(1)}, mode="all")
case("prelu", saved={"Alpha": floats(1, 4, 6, 7)}, mode="element")
case("maxout", groups=2, axis=(None, 1))
case("softmax", axis=(None, 1))
case("log_softmax", axis=(None, 1))
case("cumsum", axis=1, exclusive=BOTH, reverse=(None, True))
IMPLEMENTATIONS = None, "upscale_in_train"
case(
    "dropout", hidden="Mask", dropout_prob=0.3, is_test=BOTH, dropout_implementation=IMPLEMENTATIONS
)

CONV = {"given": "Input", "results": "Output", "strides": [2, 1], "dilations": [1, 1]}
PADDINGS, ALGORITHMS = ([1, 1], [0, 1, 2, 0]), (None, "SAME", "VALID")
FILTER = {"Filter": floats(4, 4, 3, 3)}
case("conv2d", saved=FILTER, paddings=PADDINGS, padding_algorithm=ALGORITHMS, **CONV)
case("conv2d", saved=FILTER, data_format="AnyLayout", **CONV)
case("conv2d", saved=FILTER, padding_algorithm="SAME", **CONV | {"dilations": [2, 2]})
case("conv2d", floats(2, 6, 7, 4), saved=FILTER, data_format="NHWC", paddings=PADDINGS, **CONV)
case("depthwise_conv2d", saved={"Filter": floats(8, 1, 3, 3)}, groups=4, **CONV)
case("conv2d_transpose", saved=FILTER, paddings=PADDINGS, padding_algorithm=ALGORITHMS, **CONV)
case("conv2d_transpose", saved=FILTER, output_size=[14, 9], data_format=(None, "AnyLayout"), **CONV)
case("conv2d_transpose", saved=FILTER, output_padding=[1, 0], **CONV)
case("depthwise_conv2d_transpose", saved={"Filter": floats(4, 1, 2, 2)}, groups=4, **CONV)
case("conv3d", floats(1, 2, 4, 4, 4), "Input", "Output", {"Filter": floats(3, 2, 2, 2, 2)})
POOL = {"pooling_type": ("max", "avg"), "ksize": [3, 3]}
case("pool2d", strides=[2, 2], paddings=[1, 1], ceil_mode=BOTH, exclusive=(None, False), **POOL)
case("pool2d", global_pooling=True, paddings=[1, 1], adaptive=(None, True), **POOL)
case("pool2d", adaptive=True, **POOL)
case("pool2d", strides=[2, 2], padding_algorithm="SAME", **POOL)
case("pool3d", floats(1, 2, 4, 4, 4), pooling_type="avg", ksize=[2, 2, 2], global_pooling=BOTH)
case("max_pool2d_with_index", results="Out Mask", ksize=[2, 2], global_pooling=BOTH)

AFFINE = {"Scale": C, "Bias": floats(4)}
NORM = {"results": "Y", "saved": AFFINE | {"Mean": floats(4), "Variance": np.abs(C)}}
NORM["hidden"] = "MeanOut VarianceOut SavedMean SavedVariance"
case("batch_norm", is_test=BOTH, use_global_stats=(None, True), **NORM)
case("batch_norm", floats(5, 4), is_test=True, data_layout="NCHW", **NORM)
case("batch_norm", floats(2, 3, 3, 4), is_test=True, data_layout="NHWC", **NORM)
case("instance_norm", results="Y", saved=AFFINE, hidden="SavedMean SavedVariance")
case("group_norm", results="Y", saved=AFFINE, hidden="Mean Variance", groups=2)
case("layer_norm", results="Y", saved={"Scale": floats(168)}, hidden="Mean Variance")
case("layer_norm", floats(2, 3, 4), "X", "Y", AFFINE, hidden="Mean Variance", begin_norm_axis=2)
case("affine_channel", saved=AFFINE, data_layout="NCHW")
case("affine_channel", floats(2, 3, 3, 4), saved=AFFINE)
case("lrn", hidden="MidOut", n=3, k=1.0, alpha=0.5, beta=0.75)

case("mul", saved={"Y": floats(168, 3)}, x_num_col_dims=(None, 1))
case("mul", saved={"Y": floats(7, 3)}, x_num_col_dims=3)
case("matmul", saved={"Y": floats(7, 7)}, transpose_Y=BOTH, alpha=(None, 1.0, 0.5))
case("matmul", fed={"Y": X}, transpose_X=True, alpha=0.5)
case("matmul_v2", saved={"Y": floats(7, 7)}, trans_y=(None, True))
case("fc", given="Input", saved={"W": floats(168, 4), "Bias": C}, activation_type=(None, "relu"))
IDS, TABLE = ints([1], [0], [4], dtype="int64"), {"W": ROWS}
for name in ("lookup_table", "lookup_table_v2"):
    case(name, IDS, "Ids", saved=TABLE, padding_idx=(None, np.int64(0)))
case("one_hot_v2", IDS, depth=5)

for name, scale in [("interp", (1.3, 2.0)), ("interp_v2", [1.5, 1.5])]:
    for method in ("nearest", "bilinear", "bicubic")[: 2 + ("v2" in name)]:
        how = {"interp_method": method, "align_corners": BOTH, "align_mode": (None, 0)}
        case(f"{method}_{name}", scale=scale, out_h=-1, out_w=-1, **how)
        case(f"{method}_{name}", out_h=9, out_w=5, **how)
        case(f"{method}_{name}", fed={"OutSize": ints(8, 9)}, interp_method=method)
case(
    "grid_sampler", results="Output", fed={"Grid": floats(2, 3, 3, 2)}, align_corners=(None, False)
)
case("pad", paddings=[0, 0, 1, 0, 2, 1, 0, 3], pad_value=1.0)
case("pad3d", floats(1, 2, 3, 4, 4), paddings=[1, 2, 0, 1, 1, 0], mode=("constant", "replicate"))
case("pixel_shuffle", upscale_factor=2)
case("shuffle_channel", group=2)
case("unfold", results="Y", kernel_sizes=[2, 2], strides=[1, 1], paddings=[0] * 4, dilations=[1, 1])
case("temporal_shift", seg_num=2, shift_ratio=0.25)

for end, hidden in (("", ""), ("2", "XShape")):
    case(f"reshape{end}", hidden=hidden, shape=[0, -1, 7])
    case(f"transpose{end}", hidden=hidden, axis=[0, 2, 3, 1])
case("flatten2", hidden="XShape", axis=(None, 0, 2))
case("squeeze2", floats(2, 1, 3, 1), hidden="XShape", axes=([], [1], [-1, 2]))
case("unsqueeze2", hidden="XShape", axes=[1, 3])
case("reshape2", fed={"Shape": ints(8, 42)}, hidden="XShape", shape=[2, -1])
case("flatten_contiguous_range", hidden="XShape", start_axis=1, stop_axis=2)
case("concat", [X, 2 * X], axis=(None, 1, -1))
case("stack", [X, 2 * X], results="Y", axis=1)
case("sum", [X, 2 * X])
case("split", results="Out Out", axis=1, num=2)
case("split", results="Out Out", axis=1, sections=[1, -1])
case("slice", given="Input", axes=[1, 3], starts=[1, -3], ends=[2, 99], decrease_axis=(None, [1]))
case("strided_slice", given="Input", axes=[2], starts=[5], ends=[0], strides=[-2], infer_flags=[1])
case("crop_tensor", shape=[2, 2, 3, -1], offsets=[0, 1, 2, 0])
case("expand", expand_times=[1, 2, 1, 2])
case("expand_v2", floats(4, 1), shape=[2, -1, 3])
case("expand_as_v2", floats(4, 1), target_shape=[2, 4, 3])
case("tile", repeat_times=[2, 1])
case("flip", axis=[1, 2])
case("reverse", axis=[1])
case("roll", shifts=[np.int64(2)], axis=[np.int64(1)])
case("tril_triu", diagonal=1, lower=BOTH)
case("gather", ROWS, fed={"Index": ints(3, 0)}, axis=(None, 1))
case("gather", ROWS, fed={"Index": ints([3], [0])})
case("gather_nd", fed={"Index": ints([1, 3], [0, 2])})
case("index_select", fed={"Index": ints(3, 0)}, dim=1)
case("scatter", ROWS, fed={"Ids": ints(3, 0), "Updates": floats(2, 8)}, overwrite=(None, False))
case("where_index", X > 1, "Condition")
case("shape", given="Input")
case("cast", 3 * X, in_dtype=5, out_dtype=(2, 3, 0))
case("fill_any_like", value=2.0, dtype=(None, 2))
case("fill_constant_batch_size_like", given="Input", shape=[-1, 3], value=2.0, dtype=5)
case("range", ints(1), "Start", fed={"End": ints(9), "Step": ints(3)})
case("arg_max", axis=np.int64(1), keepdims=(None, True), dtype=(None, -1, 2), flatten=(None, True))
case("arg_min", axis=np.int64(-1))
case("argsort", results="Out Indices", axis=1, descending=(None, True))
case("top_k", results="Out Indices", k=2)
case("top_k_v2", results="Out Indices", k=2, axis=(None, 1), largest=(None, False))

CORNERS = np.sort(np.abs(floats(1, 20, 2, 2)), 2).reshape(1, 20, 4)
NMS = {"given": "BBoxes", "fed": {"Scores": np.abs(floats(1, 3, 20)) / 4}, "score_threshold": 0.1}
NMS |= {"nms_top_k": 10, "keep_top_k": 8, "background_label": (None, -1)}
case("multiclass_nms", CORNERS, **NMS)
case("multiclass_nms3", CORNERS, results="Out Index NmsRoisNum", **NMS)
case("matrix_nms", CORNERS, results="Out Index RoisNum", **NMS)
PRIORS = {"min_sizes": [2.0], "aspect_ratios": [1.0, 2.0], "variances": [0.1, 0.1, 0.2, 0.2]}
case("prior_box", X, "Input", "Boxes Variances", fed={"Image": floats(2, 3, 12, 14)}, **PRIORS)
DECODE = {"code_type": "decode_center_size", "variance": [0.1, 0.1, 0.2, 0.2]}
case(
    "box_coder", CORNERS[0], "PriorBox", "OutputBox", fed={"TargetBox": floats(2, 20, 4)}, **DECODE
)
YOLO = {"fed": {"ImgSize": ints([64, 64])}, "class_num": 2, "anchors": [10, 13, 16, 30]}
case("yolo_box", floats(1, 14, 2, 2), results="Boxes Scores", **YOLO)
REGIONS = {"ROIs": 2 * CORNERS[0, :3], "RoisNum": ints(2, 1)}
case("roi_align", fed=REGIONS, pooled_height=2, pooled_width=2, aligned=(None, True))


def listed(slots):
    """The variables of each slot, and all their arrays by name."""
    groups = {key: x if isinstance(x, list) else [x] for key, x in slots.items()}
    names = {key: [f"{key}_{i}" for i in range(len(group))] for key, group in groups.items()}
    return names, {x: array for key in groups for x, array in zip(names[key], groups[key])}


@pytest.mark.parametrize("name", CASES)
def test_an_old_op(name, tmp_path):
    op, fed, saved, fetched, hidden, attributes = CASES[name]
    (inputs, feeds), (weights, arrays) = listed(fed), listed(saved)
    outputs, results = listed({key: [X] * fetched.count(key) for key in fetched})
    outputs |= {
        key: weights.get(key.removesuffix("Out") * key.endswith("Out"), key) for key in hidden
    }
    ops = [(op, inputs | weights, outputs, attributes)]
    expected = in_paddle_inference(
        write(tmp_path, ops, feeds, arrays, results), feeds, "is_test" in attributes
    )
    model = load_inference_model(write(tmp_path, ops, feeds, arrays, dict(zip(results, expected))))
    for actual, wanted in zip(paddle.utils.flatten(model(feeds)), expected):
        assert (actual.numpy().dtype, tuple(actual.shape)) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(actual.numpy(), wanted, rtol=1e-4, atol=1e-5)
