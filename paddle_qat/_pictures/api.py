"""``load_pictures``: a folder as the batches of a loaded model."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from numpy import ndarray
from paddle import nn

from .._loading.model import InferenceModel

_PACKAGES = {"cv2": "opencv-python-headless", "yaml": "pyyaml"}


def load_pictures(
    model: nn.Layer,
    path: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> Sequence[dict[str, ndarray]]:
    """The batches for a loaded model, prepared as the config in its folder says.

    There is one batch for each picture, in order of name. A batch is a dict of arrays by the names
    of the model's inputs, and is read when it is asked for. Files that are no pictures are named
    in a warning and skipped.

    Args:
        model: From ``load_inference_model``.
        path: A folder of pictures, with its subfolders. Or a folder of prepared inputs, with a
            ``.npy`` file for each batch, or a ``.npz`` file that holds the inputs by name.
        config: In place of the model's own: a suite's YAML file, or ``"imagenet"``,
            ``"ppocr-det"``, ``"ppocr-cls"`` or ``"ppocr-rec"``.
        size, mean, std: In place of a config. A picture is resized to ``size`` (height and
            width), and becomes ``(RGB / 255 - mean) / std``. ``size`` is by default the model's.

    Examples:
        >>> import os, PIL.Image
        >>> spec = [paddle.static.InputSpec([None, 1, 28, 28], name="image")]
        >>> paddle.jit.save(paddle.vision.models.LeNet(), "lenet/inference", spec)
        >>> os.mkdir("digits")
        >>> PIL.Image.new("L", (40, 40)).save("digits/0.png")
        >>> batches = load_pictures(load_inference_model("lenet"), "digits", mean=0.5, std=0.5)
        >>> len(batches), batches[0]["image"].shape
        (1, (1, 1, 28, 28))
    """
    if not isinstance(model, InferenceModel):
        raise TypeError(f"model must come from load_inference_model, got {type(model).__name__}.")
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, got {path!r}.")
    if not isinstance(config, (str, os.PathLike, type(None))):
        raise TypeError(f"config must be a name or a path, got {config!r}.")
    require_packages()
    from .folder import batches_in

    return batches_in(model.interface, Path(path).expanduser(), config, size, mean, std)


def require_packages() -> None:
    if missing := [pip for name, pip in _PACKAGES.items() if not importlib.util.find_spec(name)]:
        raise ImportError(
            f"Reading pictures needs the extra paddle-qat[pictures]. Run: pip install "
            f'{" ".join(missing)} (or, in a checkout, pip install ".[pictures]").'
        )
