"""Our tensors equal those of the suites' own deployment code, which is run from their wheels."""

import __future__

import ast
import copy
import math
import re
import types
import typing
from functools import partial, wraps
from unittest import mock

import cv2
import numpy as np
import ppocr_files
import pytest
from helpers import assert_close
from PIL import Image
from saved_models import OPEN, blotches, operations, taking, write

from paddle_qat import load_pictures

SIZES = (97, 150), (203, 61), (20, 333), (14, 30), (70, 70)
MOMENTS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    return [write(folder / f"{i}.png", blotches(*size, i)) for i, size in enumerate(SIZES)]


def definitions(package, version, *files, **names):
    """The functions and classes of those files, without the imports that need the whole suite."""
    try:
        root = ppocr_files.unpacked(package, version)
    except ValueError as error:
        pytest.skip(str(error))
    names = {"cv2": cv2, "np": np, "math": math, "Image": Image, "partial": partial} | names
    names = vars(typing) | {"logging": mock.Mock(), "wraps": wraps, "re": re} | names
    for file in files:
        tree = ast.parse((root / file).read_bytes())
        kinds = ast.FunctionDef, ast.ClassDef, ast.Assign
        tree.body = [node for node in tree.body if isinstance(node, kinds)]
        for node in ast.walk(tree):
            if hasattr(node, "decorator_list"):
                wanted = ("register", "staticmethod")
                node.decorator_list = [
                    x for x in node.decorator_list if ast.unparse(x).startswith(wanted)
                ]
        exec(compile(tree, file, "exec", __future__.annotations.compiler_flag), names)
    return types.SimpleNamespace(**names)


def assert_fed(model, pictures, expected):
    for picture, batch in zip(pictures, load_pictures(model, pictures[0].parent)):
        wanted = expected(str(picture))
        assert [x.shape for x in batch.values()] == [x.shape for x in wanted]
        for ours, theirs in zip(batch.values(), wanted):
            assert_close(ours, theirs, atol=1e-4)


class Fed(Exception):
    """It carries what a predictor gave its runner."""


def in_paddlex(task, predictor, config):
    def read(*files, **names):
        paths = (f"inference/models/{file}.py" for file in files)
        return definitions("paddlex", "3.7.2", *paths, **names)

    def runner(x):
        raise Fed(*x)

    register = definitions("paddlex", "3.7.2", "utils/func_register.py")
    reader = {
        "ImageReader": lambda backend, flags: mock.Mock(read=partial(cv2.imread, flags=flags))
    }
    functions = read("common/vision/funcs")
    common = read(
        "../common/reader/image_reader", "common/vision/processors", F=functions, **reader
    )
    names = vars(common) | {f"Common{key}": x for key, x in vars(common).items()}
    names |= {"RunnerPredictor": object, "TransformersPredictor": object}
    names |= {"FuncRegister": register.FuncRegister, "validate_text_rec_image_array": mock.Mock()}
    names |= {"MODELS": [], "SIMFANG_FONT": None, "ndarray": np.ndarray}
    files = f"{task}/processors", f"{task}/predictor"
    facts = {"config": copy.deepcopy(config), "model_name": config["Global"]["model_name"]}
    own = type("Own", (getattr(read(*files, **names), predictor),), facts)()
    own.runner = runner

    def expected(path):
        with pytest.raises(Fed) as fed:
            own.process(mock.MagicMock(instances=[path]))
        return fed.value.args

    return expected


def named(name):
    return {"Global": {"model_name": name}}


DECODE = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
NORMALIZE = {"NormalizeImage": {"scale": 1 / 255, "order": "", **MOMENTS}}
CHW = {"ToCHWImage": None}
CLASSIFIER_STEPS = [
    [{"ResizeImage": {"resize_short": 40}}, {"CropImage": {"size": 32}}, NORMALIZE, CHW],
    [{"ResizeImage": {"size": [48, 24]}}, {"CropImage": {"size": [40, 20]}}, NORMALIZE, CHW],
    [{"ResizeImage": {"size": 32, "backend": "pil", "interpolation": "bicubic"}}, NORMALIZE, CHW],
]


@pytest.mark.parametrize("steps", CLASSIFIER_STEPS)
def test_classifiers(steps, pictures):
    config = operations(*steps, PostProcess={"Topk": {"topk": 1}}, **named("PP-LCNet"))
    expected = in_paddlex("image_classification", "ClasRunnerPredictor", config)
    assert_fed(taking(config), pictures, expected)

    suite = definitions("paddleclas", "2.6.0", "deploy/python/preprocess.py")

    def in_paddleclas(path):
        pixels = cv2.imread(path)[..., ::-1]
        for name, options in (item for step in steps for item in step.items()):
            pixels = getattr(suite, name)(**options or {})(pixels)
        return [pixels[None]]

    assert_fed(taking(operations(*steps), "inference_cls.yaml"), pictures, in_paddleclas)


@pytest.mark.parametrize(
    ("name", "resize"),
    [
        ("PP-OCRv4_mobile_det", {"resize_long": 128}),
        ("PP-OCRv3_mobile_det", None),
        ("PP-OCRv4_mobile_seal_det", {"resize_long": 320}),
        ("PP-OCRv5_server_det", {"image_shape": [64, 96]}),
        ("PP-OCRv5_server_det", {"image_shape": [64, 96], "keep_ratio": True}),
    ],
)
def test_text_detectors(name, resize, pictures):
    normalize = {"NormalizeImage": {"scale": "1./255.", "order": "hwc", **MOMENTS}}
    steps = DECODE, {"DetLabelEncode": None}, {"DetResizeForTest": resize}, normalize, CHW
    config = operations(*steps, PostProcess={"name": "DBPostProcess"}, **named(name))
    expected = in_paddlex("text_detection", "TextDetRunnerPredictor", config)
    assert_fed(taking(config), pictures, expected)


def test_recognisers(pictures):
    steps = DECODE, {"RecResizeImg": {"image_shape": [3, 48, 320]}}, {"KeepKeys": {"keep_keys": []}}
    ending = {"name": "CTCLabelDecode", "character_dict": ["a"]}
    config = operations(*steps, PostProcess=ending, **named("PP-OCRv4_mobile_rec"))
    expected = in_paddlex("text_recognition", "TextRecRunnerPredictor", config)
    assert_fed(taking(config), pictures, expected)


def step(kind, **options):
    return {"type": kind, **options}


DETECTOR = {"im_shape": (-1, 2), "image": OPEN, "scale_factor": (-1, 2)}
TO_TENSOR = step("NormalizeImage", is_scale=True, **MOMENTS), step("Permute")
STRETCH = step("Resize", target_size=[48, 64], keep_ratio=False, interp=2)
FIT = step("Resize", target_size=[64, 100], keep_ratio=True, interp=1)


@pytest.mark.parametrize(
    "steps",
    [
        [STRETCH, *TO_TENSOR],
        [FIT, *TO_TENSOR, step("PadStride", stride=32)],
        [FIT, step("Pad", size=[100, 110], fill_value=[114.0] * 3), step("Permute")],
        [step("WarpAffine", input_h=64, input_w=64, keep_res=False), *TO_TENSOR],
        [step("WarpAffine", keep_res=True), *TO_TENSOR],
    ],
)
def test_detectors_in_paddlex(steps, pictures):
    config = {"Preprocess": steps, "label_list": ["a"], **named("RT-DETR-L")}
    expected = in_paddlex("object_detection", "DetRunnerPredictor", config)
    assert_fed(taking(config, **DETECTOR), pictures, expected)


@pytest.mark.parametrize(
    "steps", [[STRETCH, *TO_TENSOR], [FIT, *TO_TENSOR, step("PadStride", stride=32)]]
)
def test_detectors_in_paddledetection(steps, pictures):
    """Its wheel has no deployment code, but PaddleClas ships that for its own detectors."""
    suite = definitions("paddleclas", "2.6.0", "deploy/python/det_preprocess.py")

    def expected(path):
        pixels, facts = suite.decode_image(path, {"input_shape": [3, 0, 0]})
        for options in map(dict, steps):
            pixels, facts = getattr(suite, f"Det{options.pop('type')}")(**options)(pixels, facts)
        return [x[None] for x in (facts["im_shape"], pixels, facts["scale_factor"])]

    assert_fed(taking({"Preprocess": steps}, "infer_cfg.yml", **DETECTOR), pictures, expected)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [step("Resize", target_size=[64, 32])],
        [step("Resize", target_size=[90, 50], keep_ratio=True, size_divisor=8)],
        [step("ResizeByLong", long_size=50), step("Padding", target_size=[60, 50])],
        [step("ResizeByShort", short_size=30)],
        [step("LimitLong", max_long=100, min_long=50)],
    ],
)
def test_segmenters(steps, pictures):
    steps = [*steps, step("Normalize", **MOMENTS)]
    functional = definitions("paddleseg", "2.8.0", "transforms/functional.py")
    suite = definitions("paddleseg", "2.8.0", "transforms/transforms.py", functional=functional)
    compose = suite.Compose([getattr(suite, x.pop("type"))(**x) for x in map(dict, steps)])
    config = {"Deploy": {"transforms": steps}}
    assert_fed(
        taking(config, "deploy.yaml"), pictures, lambda x: [compose({"img": x})["img"][None]]
    )
    if {x["type"] for x in steps} <= {"Resize", "Normalize"}:
        config |= named("PP-LiteSeg-T")
        expected = in_paddlex("semantic_segmentation", "SegRunnerPredictor", config)
        assert_fed(taking(config), pictures, expected)
