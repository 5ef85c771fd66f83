"""Speed of the suites' own models after ``quantize(target="onnxruntime")``, with random weights.

It needs ``pip install --no-deps paddleclas==2.6.0 paddledet==2.6.0 paddleseg==2.8.0`` and what
those import. Of detectors, the backbone and neck are timed. The float file and ONNX Runtime's own
quantizer get blocks that the model's own method has merged; ours gets the model as it is.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, processor, ratio

import paddle_qat

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from resnet18_imagenet import onnx_predictor
from runtime_peer import quantize_with_runtime


def classifier(name: str) -> nn.Layer:
    sys.modules.setdefault("faiss", types.ModuleType("faiss"))  # Only retrieval needs it.
    import paddleclas

    return getattr(paddleclas, name)(pretrained=False)


def segmenter(name: str) -> nn.Layer:
    from paddleseg import models

    if name == "PPLiteSeg":
        return models.PPLiteSeg(19, models.backbones.STDC1(), arm_out_chs=[32, 64, 128])
    return getattr(models, name)(19)


class Body(nn.Layer):
    """A detector's backbone and neck."""

    def __init__(self, backbone: nn.Layer, neck: nn.Layer) -> None:
        super().__init__()
        self.backbone, self.neck = backbone, neck

    def forward(self, x: paddle.Tensor) -> list[paddle.Tensor]:
        return self.neck(self.backbone({"image": x}))


def detector(name: str) -> nn.Layer:
    from ppdet import modeling

    if name == "PicoDet":
        backbone = modeling.LCNet(0.75, [3, 4, 5])
        neck = partial(modeling.LCPAN, out_channels=96, num_features=4, spatial_scales=[1 / 8] * 3)
    else:
        small = {"width_mult": 0.5, "depth_mult": 0.33, "act": "swish"}
        backbone = modeling.CSPResNet(use_large_stem=True, use_alpha=True, **small)
        neck = partial(modeling.CustomCSPPAN, out_channels=[768, 384, 192], spp=True, **small)
    return Body(backbone, neck([shape.channels for shape in backbone.out_shape]))


MODELS = {
    **{
        name: (partial(classifier, name), 224)
        for name in (
            *("PPLCNet_x1_0", "PPLCNetV2_base", "PPHGNetV2_B0", "MobileNetV3_large_x1_0"),
            *("ResNet50_vd", "RepVGG_A0", "DeiT_tiny_patch16_224"),
            "SwinTransformer_tiny_patch4_window7_224",
        )
    },
    **{name: (partial(detector, name), 320) for name in ("PPYOLOE", "PicoDet")},
    **{name: (partial(segmenter, name), 256) for name in ("PPLiteSeg", "BiSeNetV2")},
}


def built(name: str, images: paddle.Tensor) -> nn.Layer:
    """Random weights need real BatchNorm statistics, or the activations vanish."""
    paddle.seed(0)
    model = MODELS[name][0]()
    if any(hasattr(layer, "_variance") for layer in model.sublayers()):
        paddle_qat.reestimate_batch_norm(model, [images])
    model.eval()
    return model


def speeds(name: str, folder: Path, rounds: int, threads: int) -> tuple[dict[str, np.ndarray], str]:
    size = MODELS[name][1]
    images, spec = (
        paddle.randn([2, 3, size, size]),
        [paddle.static.InputSpec([None, 3, size, size])],
    )
    paths = {kind: folder / f"{kind}.onnx" for kind in ("float", "peer", "ours")}
    model = built(name, images)
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    for layer in model.sublayers():
        for merge in ("re_parameterize", "convert_to_deploy"):
            getattr(layer, merge, lambda: None)()
    paddle_qat.export(model, paths["float"], spec, inputs=images[:1])
    quantize_with_runtime(paths["float"], paths["peer"], [images.numpy()])

    model = MODELS[name][0]()
    model.set_state_dict(state)
    paddle_qat.quantize(model, images[:1], target="onnxruntime")
    paddle_qat.calibrate(model, [images], method="minmax")
    result = paddle_qat.export(model, paths["ours"], spec, inputs=images[:1])
    runs = {
        kind: partial(onnx_predictor(path, threads), images[:1].numpy())
        for kind, path in paths.items()
    }
    integer = len(result.integer_layers)
    return interleaved(runs, rounds), f"{integer}/{integer + len(result.float_layers)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    print(f"{processor()}\n{'Speed over float':42}{'ours':22}{'its quantizer':22}integer")
    medians = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            seconds, kernels = speeds(name, Path(folder), options.rounds, options.threads)
        ours, peer = (ratio(seconds["float"], seconds[kind]) for kind in ("ours", "peer"))
        print(f"{name:42}{ours:22}{peer:22}{kernels}", flush=True)
        medians.append([np.median(seconds["float"] / seconds[kind]) for kind in ("ours", "peer")])
    ours, peer = np.exp(np.log(medians).mean(axis=0))
    print(f"{'Geometric mean':42}{ours:<22.2f}{peer:.2f}")


if __name__ == "__main__":
    main()
