"""The suites' preprocessing steps, each as its suite's deployment code carries it out.

A step's builder reads its options, and returns a function from picture to picture. Channels stay
last throughout. Sizes are height and width in PaddleDetection and PaddleOCR, and width and height
in PaddleClas and PaddleSeg.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Optional

import cv2
import numpy as np
from PIL import Image

from .options import Options
from .picture import Picture

Step = Callable[[Picture], Picture]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LONGEST_TEXT_SIDE, _LONGEST_LINE = 4000, 3200
_OPENCV_METHODS = {
    name: method
    for method, names in (
        (cv2.INTER_NEAREST, "0 nearest"),
        (cv2.INTER_LINEAR, "1 linear bilinear"),
        (cv2.INTER_CUBIC, "2 cubic bicubic"),
        (cv2.INTER_AREA, "3 area"),
        (cv2.INTER_LANCZOS4, "4 lanczos lanczos4"),
    )
    for name in names.split()
}
_PILLOW_METHODS = {method.name.lower(): method for method in Image.Resampling} | {
    "linear": Image.Resampling.BILINEAR,
    "lanczos4": Image.Resampling.LANCZOS,
}


@dataclass(frozen=True)
class Context:
    paddlex_name: str | None
    """The model's name, if PaddleX deploys it. Some of its steps differ from the suites' own."""
    fixed_width: int | None


Builder = Callable[[Options, Context], Optional[Step]]


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _factor_to_fit(picture: Picture, size: list[int]) -> float:
    """The long side fits the larger size, and the short side the smaller one."""
    sides = picture.height, picture.width
    return min(max(size) / max(sides), min(size) / min(sides))


def _normalizer(options: Options, scale: float, mean: object, std: object) -> Step:
    means, deviations = options.numbers("mean", mean), options.numbers("std", std)
    if not all(deviations):
        raise options.refusal("std", "other than zero")
    return lambda picture: picture.normalized(scale, means, deviations)


# PaddleClas and PaddleOCR


def _decode(options: Options, context: Context) -> Step:
    options.ignore("channel_first", "to_np", "backend", "ignore_orientation")
    is_rgb = options.choice("img_mode", {"rgb": True, "bgr": False}, "rgb")
    is_rgb = options.flag("to_rgb", is_rgb)
    return lambda picture: picture.in_order(is_rgb)


def _resize_image(options: Options, context: Context) -> Step:
    options.ignore("return_numpy", "size")
    short = options.size("resize_short") if options.has("resize_short") else None
    size = [] if short else options.sizes("size", 2)
    is_pillow = options.choice("backend", {"cv2": False, "pil": True}, "cv2")
    methods: dict[str, int] = dict(_PILLOW_METHODS if is_pillow else _OPENCV_METHODS)
    method = options.choice("interpolation", methods, "linear")

    def resize(picture: Picture) -> Picture:
        factor = (short or 0) / min(picture.height, picture.width)
        width, height = size or (round(picture.width * factor), round(picture.height * factor))
        if not is_pillow:
            return picture.resized(height, width, method)
        pixels = picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels
        return picture.with_pixels(
            np.array(Image.fromarray(pixels).resize((width, height), method))
        )

    return resize


def _crop_image(options: Options, context: Context) -> Step:
    width, height = options.sizes("size", 2, 224)
    return lambda picture: picture.cropped(height, width)


def _normalize_image(options: Options, context: Context) -> Step:
    options.ignore("order", "output_fp16")
    if not (scale := options.number("scale", 1 / 255)):
        raise options.refusal("scale", "other than zero")
    normalize = _normalizer(options, scale, IMAGENET_MEAN, IMAGENET_STD)
    if options.size("channel_num", 3) != 4:
        return normalize

    def with_empty_channel(picture: Picture) -> Picture:
        picture = normalize(picture)
        pixels = np.pad(picture.pixels, [(0, 0), (0, 0), (0, 1)])
        return picture.with_pixels(pixels, to_levels=(64.0, 128.0))

    return with_empty_channel


def _resize_page(options: Options, context: Context) -> Step:
    keeps_ratio, name = options.flag("keep_ratio", False), context.paddlex_name
    shape = options.sizes("image_shape", 2) if options.has("image_shape") else None
    # PaddleX shrinks large pages for PP-OCR's detectors, and enlarges small ones for all others.
    shrinks = name is None or (name.startswith("PP-OCR") and "seal" not in name)
    limit = options.size("resize_long", 960 if shrinks else 736)
    if options.has("limit_side_len"):
        limit, shrinks = options.size("limit_side_len"), False
    kinds = {kind: kind for kind in ("max", "min", "resize_long")}
    kind = options.choice("limit_type", kinds, "max" if shrinks else "min")
    longest = options.size("max_side_limit", _LONGEST_TEXT_SIDE)

    def resize(picture: Picture) -> Picture:
        if picture.height + picture.width < 64:
            picture = picture.padded(max(picture.height, 32), max(picture.width, 32), 0)
            picture = picture.with_pixels(picture.pixels.astype(np.uint8))
        sides = picture.height, picture.width
        if shape:
            width = _round_up(sides[1] * shape[0] / sides[0], 32) if keeps_ratio else shape[1]
            return picture.resized(shape[0], width)
        factor = {
            "max": min(limit / max(sides), 1),
            "min": max(limit / min(sides), 1),
            "resize_long": limit / max(sides),
        }[kind]
        scaled = [int(side * factor) for side in sides]
        scaled = [int(side * min(longest / max(scaled), 1)) for side in scaled]
        return picture.resized(*(max(round(side / 32), 1) * 32 for side in scaled))

    return resize


def _line(options: Options, default: list[int], can_grow: bool) -> Step:
    options.ignore("infer_mode", "eval_mode", "character_dict_path", "padding")
    _, height, least = options.sizes("image_shape", 3, default)

    def resize(picture: Picture) -> Picture:
        ratio = picture.width / picture.height
        width = min(int(height * max(least / height, ratio)), _LONGEST_LINE) if can_grow else least
        picture = picture.resized(height, min(math.ceil(height * ratio), width))
        return picture.normalized(1 / 255, 0.5, 0.5).padded(height, width, 0)

    return resize


def _line_to_read(options: Options, context: Context) -> Step:
    return _line(options, [3, 48, 320], can_grow=context.fixed_width is None)


def _line_to_classify(options: Options, context: Context) -> Step:
    return _line(options, [3, 48, 192], can_grow=False)


def _resize_table(options: Options, context: Context) -> Step:
    options.ignore("resize_bboxes", "infer_mode")
    longest = options.size("max_len", 488)
    return lambda picture: picture.scaled(longest / max(picture.height, picture.width))


def _pad_table(options: Options, context: Context) -> Step:
    (height, width), value = options.sizes("size", 2, 488), options.number("pad_value", 0)
    return lambda picture: picture.padded(height, width, value)


# PaddleDetection


def _resize_for_detector(options: Options, context: Context) -> Step:
    is_paddlex = context.paddlex_name is not None
    size, keeps_ratio = options.sizes("target_size", 2), options.flag("keep_ratio", not is_paddlex)
    if options.has("max_size"):  # Before version 2. With a limit, it served models with LoD.
        options.ignore("image_shape", "resize_box")
        if options.number("max_size") or not options.flag("use_cv2", True):
            raise ValueError(f"{options.place} must have max_size: 0 and use_cv2: true.")
        keeps_ratio = False
    method = options.choice("interp", _OPENCV_METHODS, "cubic" if is_paddlex else "linear")

    def resize(picture: Picture) -> Picture:
        sides = picture.height, picture.width
        y, x = size[0] / sides[0], size[1] / sides[1]
        if keeps_ratio:
            y = x = _factor_to_fit(picture, size)
            if not is_paddlex and round(min(size) / min(sides) * max(sides)) <= max(size):
                y = x = min(size) / min(sides)
        if is_paddlex:
            pixels = picture.resized(round(sides[0] * y), round(sides[1] * x), method).pixels
            y, x = pixels.shape[0] / sides[0], pixels.shape[1] / sides[1]
        else:  # From factors, OpenCV samples other places than from a size.
            pixels = cv2.resize(picture.pixels, None, fx=x, fy=y, interpolation=method)
        return picture.with_pixels(pixels, scale_factor=(y, x), im_shape=pixels.shape[:2])

    return resize


def _normalize_for_detector(options: Options, context: Context) -> Step:
    options.ignore("is_channel_first", "mean", "std")
    scale = 1 / 255 if options.flag("is_scale", True) else 1.0
    only_scales = options.choice("norm_type", {"mean_std": False, "none": True}, "mean_std")
    if only_scales and context.paddlex_name is None:
        return lambda picture: picture.normalized(scale, 0, 1)
    return _normalizer(options, scale, IMAGENET_MEAN, IMAGENET_STD)


def _permute(options: Options, context: Context) -> Step:
    options.ignore("channel_first")
    is_bgr = options.flag("to_bgr", False)
    return lambda picture: picture.in_order(False) if is_bgr else picture


def _pad_to_stride(options: Options, context: Context) -> Step | None:
    default = 0 if context.paddlex_name is None else 32
    if options.number("stride", default) <= 0:
        return None
    stride = options.size("stride", default)
    return lambda x: x.padded(_round_up(x.height, stride), _round_up(x.width, stride), 0)


def _pad_for_detector(options: Options, context: Context) -> Step:
    value = options.numbers("fill_value", 114 if context.paddlex_name is None else 127.5)
    height, width = options.sizes("size", 2)
    return lambda picture: picture.padded(height, width, value)


def _letterbox(options: Options, context: Context) -> Step:
    height, width = options.sizes("target_size", 2)

    def resize(picture: Picture) -> Picture:
        factor = min(height / picture.height, width / picture.width)
        inner = picture.scaled(factor, cv2.INTER_AREA)
        top, left = (height - inner.height) // 2, (width - inner.width) // 2
        boxed = inner.padded(height, width, 128, top, left)
        return replace(boxed, scale_factor=(factor, factor), im_shape=inner.pixels.shape[:2])

    return resize


def _warped(
    picture: Picture, factor: float, centre: tuple[float, float], size: list[int]
) -> Picture:
    """Scaled by ``factor``, with ``centre`` in the middle of ``size``. Both have x first."""
    x, y = (side / 2 - factor * at for side, at in zip(size, centre))
    matrix = np.array([[factor, 0, x], [0, factor, y]])
    return picture.with_pixels(cv2.warpAffine(picture.pixels, matrix, size))


def _warp_to_centre(options: Options, context: Context) -> Step:
    options.ignore("scale", "shift", "down_ratio")
    keeps_size = options.flag("keep_res", context.paddlex_name is not None)
    size, pad = (
        [options.size("input_w", 512), options.size("input_h", 512)],
        options.size("pad", 31),
    )

    def warp(picture: Picture) -> Picture:
        picture, width, height = picture.in_order(False), picture.width, picture.height
        if keeps_size:
            grown = [(width | pad) + 1, (height | pad) + 1]
            return _warped(picture, 1, (width // 2, height // 2), grown)
        return _warped(picture, size[0] / max(width, height), (width / 2, height / 2), size)

    return warp


def _warp_person(options: Options, context: Context) -> Step:
    size, is_unbiased = options.sizes("trainsize", 2), options.flag("use_udp", False)

    def warp(picture: Picture) -> Picture:
        width, height = picture.width, picture.height
        if not is_unbiased:
            return _warped(picture, size[0] / width, (width / 2, height / 2), size)
        matrix = np.array([[(size[0] - 1) / width, 0, 0], [0, (size[1] - 1) / height, 0]])
        return picture.with_pixels(cv2.warpAffine(picture.pixels, matrix, size))

    return warp


# PaddleSeg


def _resize_for_masks(options: Options, context: Context) -> Step | None:
    is_paddlex = context.paddlex_name is not None
    keeps_ratio = options.flag("keep_ratio", is_paddlex)
    multiple = options.size("size_divisor", 32 if is_paddlex else 1)
    method = options.choice("interp", _OPENCV_METHODS, "linear")
    if options.numbers("target_size", default := -1 if is_paddlex else 512)[0] == -1:
        return None
    size = options.sizes("target_size", 2, default)

    def resize(picture: Picture) -> Picture:
        width, height = size
        if keeps_ratio:
            factor = _factor_to_fit(picture, size)
            rounded = round if is_paddlex else lambda side: int(side + 0.5)
            width, height = rounded(picture.width * factor), rounded(picture.height * factor)
        return picture.resized(_round_up(height, multiple), _round_up(width, multiple), method)

    return resize


def _resize_by_long(options: Options, context: Context) -> Step:
    size = options.size("long_size")
    return lambda picture: picture.scaled(size / max(picture.height, picture.width))


def _resize_by_short(options: Options, context: Context) -> Step:
    size, longest = options.size("short_size"), options.number("max_size", 1e10)

    def resize(picture: Picture) -> Picture:
        short, long = sorted((picture.height, picture.width))
        return picture.scaled(min(size, int(longest / long * short)) / short)

    return resize


def _limit_long(options: Options, context: Context) -> Step:
    least, most = options.number("min_long", 0), options.number("max_long", 1e10)

    def resize(picture: Picture) -> Picture:
        long = max(picture.height, picture.width)
        return picture.scaled(min(max(long, least), most) / long)

    return resize


def _pad_for_masks(options: Options, context: Context) -> Step:
    options.ignore("label_padding_value")
    width, height = options.sizes("target_size", 2)
    value = options.numbers("im_padding_value", 127.5)
    return lambda picture: picture.padded(height, width, value)


def _normalize_for_masks(options: Options, context: Context) -> Step:
    return _normalizer(options, 1 / 255, 0.5, 0.5)


def has_no_effect(name: str) -> bool:
    """Such a step handles labels, or puts the channels first, which happens at the end."""
    return name in ("KeepKeys", "TableBoxEncode", "ToCHWImage") or name.endswith("LabelEncode")


CLAS_AND_OCR: dict[str, Builder] = {
    "DecodeImage": _decode,
    "ResizeImage": _resize_image,
    "CropImage": _crop_image,
    "NormalizeImage": _normalize_image,
    "DetResizeForTest": _resize_page,
    "RecResizeImg": _line_to_read,
    "ClsResizeImg": _line_to_classify,
    "ResizeTableImage": _resize_table,
    "PaddingTableImage": _pad_table,
}
DETECTION: dict[str, Builder] = {
    "Resize": _resize_for_detector,
    "NormalizeImage": _normalize_for_detector,
    "Normalize": _normalize_for_detector,
    "Permute": _permute,
    "PadStride": _pad_to_stride,
    "Pad": _pad_for_detector,
    "LetterBoxResize": _letterbox,
    "WarpAffine": _warp_to_centre,
    "TopDownEvalAffine": _warp_person,
}
SEGMENTATION: dict[str, Builder] = {
    "Resize": _resize_for_masks,
    "ResizeByLong": _resize_by_long,
    "ResizeByShort": _resize_by_short,
    "LimitLong": _limit_long,
    "Padding": _pad_for_masks,
    "Normalize": _normalize_for_masks,
}
