"""Small saved models with configs, and pictures for them."""

import copy

import cv2
import numpy as np
import paddle
import yaml
from paddle import nn
from paddle.static import InputSpec

from paddle_qat._loading.model import InferenceModel, Interface

OPEN = (-1, 3, -1, -1)


def as_yaml(config):
    return config if isinstance(config, bytes) else yaml.safe_dump(config).encode()


def taking(config=None, name="inference.yml", **shapes):
    """All that ``load_pictures`` reads of a model."""
    model, configs = InferenceModel(), {} if config is None else {name: as_yaml(config)}
    inputs = tuple((key, shape, "float32") for key, shape in (shapes or {"x": OPEN}).items())
    model.interface = Interface(inputs, ("y",), configs)
    return model


def saved(model: nn.Layer, folder, config=None, name="inference.yml", stem="inference", **shapes):
    spec = [InputSpec(shape, name=key) for key, shape in (shapes or {"x": OPEN}).items()]
    traced = paddle.jit.to_static(copy.deepcopy(model).eval(), spec, full_graph=True, backend=None)
    paddle.jit.save(traced, str(folder / stem))
    if config is not None:
        (folder / name).write_bytes(as_yaml(config))
    return folder


def operations(*steps, **rest):
    """A config of PaddleClas or PaddleOCR."""
    return {"PreProcess": {"transform_ops": list(steps)}, **rest}


def write(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode(".png", pixels)[1].tofile(path)
    return path


def blotches(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
