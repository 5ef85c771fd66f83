"""Configs for models whose folders come without one, in the suites' own form."""

from __future__ import annotations

from typing import Any


def _config(steps: dict[str, Any], ending: dict[str, Any]) -> dict[str, Any]:
    operations = [{name: options} for name, options in steps.items()]
    return {"PreProcess": {"transform_ops": operations}, "PostProcess": ending}


_BGR = {"DecodeImage": {"img_mode": "BGR"}}

PRESETS = {
    "imagenet": _config(
        {"ResizeImage": {"resize_short": 256}, "CropImage": {"size": 224}, "NormalizeImage": None},
        {"Topk": None},
    ),
    "ppocr-det": _config(
        _BGR | {"DetResizeForTest": None, "NormalizeImage": None}, {"name": "DBPostProcess"}
    ),
    "ppocr-cls": _config(
        _BGR | {"ClsResizeImg": None}, {"name": "ClsPostProcess", "label_list": ["0", "180"]}
    ),
    "ppocr-rec": _config(_BGR | {"RecResizeImg": None}, {"name": "CTCLabelDecode"}),
}


def plain(size: Any, mean: Any, std: Any) -> dict[str, Any]:
    """``size`` is height and width, or ``None`` for the picture's own."""
    resize = {} if size is None else {"ResizeImage": {"size": list(size)[::-1]}}
    return _config(resize | {"NormalizeImage": {"mean": mean, "std": std}}, {})
