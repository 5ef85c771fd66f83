"""Speed of the suites' own models after ``quantize(target="onnxruntime")``, with random weights.

It needs ``pip install --no-deps paddleclas==2.6.0 paddledet==2.6.0 paddleseg==2.8.0`` and what
those import. Of detectors, the backbone and neck are timed. The float file and ONNX Runtime's own
quantizer get blocks that the model's own method has merged; ours gets the model as it is, with
gains wherever they stay on integers, as a trained model would have.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, processor, ratio

import paddle_qat
from paddle_qat._command.other_runtime import take_rough_ranges
from paddle_qat._runtime.modes import sites_of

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


LIGHT = (
    *("PPLCNet_x0_25", "PPLCNet_x0_5", "PPLCNetV2_small", "MobileNetV1_x0_25", "MobileNetV2_x0_25"),
    *("MobileNetV3_small_x0_35", "MobileNetV3_small_x1_0", "MobileNetV4_conv_small"),
    *("ShuffleNetV2_x0_25", "ShuffleNetV2_x1_0", "ShuffleNetV2_swish", "ESNet_x0_25"),
    *("GhostNet_x0_5", "GhostNet_x1_0", "EfficientNetB0", "TinyNet_E", "MixNet_S", "ReXNet_1_0"),
    *("MobileNeXt_x1_0", "MicroNet_M0", "StarNet_S1", "FasterNet_T0", "SqueezeNet1_1", "PeleeNet"),
    *("HarDNet39_ds", "DLA46x_c", "RegNetX_200MF", "LeViT_128S"),
)
CLASSIFIERS = (
    *("PPLCNet_x1_0", "PPLCNetV2_base", "PPHGNetV2_B0", "MobileNetV3_large_x1_0", "ResNet50_vd"),
    *("RepVGG_A0", "DeiT_tiny_patch16_224", "SwinTransformer_tiny_patch4_window7_224"),
)
SUITES = {
    **{name: (partial(classifier, name), (3, 224, 224)) for name in CLASSIFIERS},
    **{name: (partial(detector, name), (3, 320, 320)) for name in ("PPYOLOE", "PicoDet")},
    **{name: (partial(segmenter, name), (3, 256, 256)) for name in ("PPLiteSeg", "BiSeNetV2")},
}
LIGHT_MODELS = {
    "LeNet": (paddle.vision.models.LeNet, (1, 28, 28)),
    **{name: (partial(classifier, name), (3, 224, 224)) for name in LIGHT},
    "MobileFaceNet": (partial(classifier, "MobileFaceNet"), (3, 112, 112)),
    "MobileViT_XXS": (partial(classifier, "MobileViT_XXS"), (3, 256, 256)),
}
MODELS = SUITES | LIGHT_MODELS
KINDS = ("float", "peer", "ours")


def fresh(name: str) -> nn.Layer:
    with paddle.utils.unique_name.guard():  # Some name their parameters, which Paddle allows once.
        return MODELS[name][0]()


def built(name: str, images: paddle.Tensor) -> nn.Layer:
    """Random weights need real BatchNorm statistics, or the activations vanish."""
    paddle.seed(0)
    model = fresh(name)
    if any(hasattr(layer, "_variance") for layer in model.sublayers()):
        paddle_qat.reestimate_batch_norm(model, [images])
    for norm in (layer for layer in model.sublayers() if hasattr(layer, "_variance")):
        # Behind a global pool, two pictures leave some variances near zero.
        norm._variance.set_value(norm._variance + norm._mean.square())
    model.eval()
    return model


def give_gains(model: nn.Layer) -> None:
    """Random weights have no unlike channels, so ``calibrate`` would leave out the gains' ops."""
    for site in (site for site in sites_of(model) if site.tied and site.is_on):
        if not (site.tied.group.float_ops or site.tied.group.float_layers):
            site.repair("log_gains", site.tied.places % 2 / 8)


def write_files(name: str, folder: Path) -> None:
    shape = MODELS[name][1]
    images, spec = paddle.randn([2, *shape]), [paddle.static.InputSpec([None, *shape])]
    paths = {kind: folder / f"{kind}.onnx" for kind in KINDS}
    model = built(name, images)
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    for layer in model.sublayers():
        for merge in ("re_parameterize", "convert_to_deploy"):
            getattr(layer, merge, lambda: None)()
    paddle_qat.export(model, paths["float"], spec, inputs=images[:1])
    quantize_with_runtime(paths["float"], paths["peer"], [images.numpy()])

    model = fresh(name)
    model.set_state_dict(state)
    give_gains(paddle_qat.quantize(model.eval(), images[:1], target="onnxruntime"))
    take_rough_ranges(model, images)
    result = paddle_qat.export(model, paths["ours"], spec, inputs=images[:1])
    integer = len(result.integer_layers)
    (folder / "kernels").write_text(f"{integer}/{integer + len(result.float_layers)}")


def speeds(name: str, folder: Path, rounds: int, threads: int) -> dict[str, np.ndarray]:
    image = np.random.default_rng(0).standard_normal([1, *MODELS[name][1]], "float32")
    predictors = {kind: onnx_predictor(folder / f"{kind}.onnx", threads) for kind in KINDS}
    return interleaved({kind: partial(run, image) for kind, run in predictors.items()}, rounds)


def conv1d_in_paddle_inference() -> str:
    """Six layers of 128 channels on 1,000 frames, as ``export`` times them."""
    layers = ((nn.Conv1D(128, 128, 3, padding=1), nn.BatchNorm1D(128), nn.ReLU()) for _ in range(6))
    model, x = nn.Sequential(*(y for own in layers for y in own)), paddle.randn([1, 128, 1000])
    take_rough_ranges(paddle_qat.quantize(model, x, target="paddle"), x)
    with tempfile.TemporaryDirectory() as folder:
        result = paddle_qat.export(model, Path(folder, "model"), [x])
    return f"{'Conv1D, in Paddle Inference':42}{result.speed:<44.2f}{len(result.integer_layers)}/6"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--light", action="store_true", help="PaddleClas's light families")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="processes that write the files")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="files there are only timed")
    return parser.parse_args()


def main() -> None:
    options, medians = parse(), []
    names = options.names or [*(LIGHT_MODELS if options.light else SUITES)]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(options.keep or scratch, name) for name in names}
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            jobs = {
                name: pool.submit(write_files, name, folder)
                for name, folder in folders.items()
                if not (folder / "kernels").exists()
            }
        print(f"{processor()}\n{'Speed over float':42}{'ours':22}{'its quantizer':22}integer")
        for name, folder in folders.items():
            if name in jobs and (error := jobs[name].exception()):
                print(f"{name} failed: {error.__cause__ or error}", flush=True)
                continue
            seconds = speeds(name, folder, options.rounds, options.threads)
            ours, peer = (ratio(seconds["float"], seconds[kind]) for kind in ("ours", "peer"))
            print(f"{name:42}{ours:22}{peer:22}{(folder / 'kernels').read_text()}", flush=True)
            medians.append([np.median(seconds["float"] / seconds[x]) for x in ("ours", "peer")])
    if medians:
        ours, peer = np.exp(np.log(medians).mean(axis=0))
        print(f"{'Geometric mean':42}{ours:<22.2f}{peer:.2f}")
    if options.light:
        print(conv1d_in_paddle_inference())
    sys.exit(len(medians) < len(names))


if __name__ == "__main__":
    main()
