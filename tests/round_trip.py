"""Load, quantize, calibrate, train and export, without pytest. ``.ci/oldest`` runs this."""

import platform
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

import paddle_qat


def round_trip(folder, target, name):
    batches = [paddle.randn([8, 3, 8, 8]) for _ in range(3)]
    model = paddle_qat.load_inference_model(folder / "float")
    expected = model(batches[0]).numpy()
    paddle_qat.calibrate(paddle_qat.quantize(model, batches[0], target=target), batches)
    model.train()
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    model(batches[1]).square().mean().backward()
    optimizer.step()
    model.eval()
    for _ in range(2):  # The second export must know the files of the first.
        result = paddle_qat.export(model, folder / str(target) / name, inputs=batches[0])
    error = np.std(model(batches[0]).numpy() - expected) / np.std(expected)
    assert 0 < error < 0.2, error
    assert result.error < 0.05, result
    assert result.integer_layers or target is None, result
    print(f"{result.files[0].name}: {result.error:.2%} from the model, {error:.2%} from float")


def main():
    paddle.seed(0)
    print(f"Python {platform.python_version()}, Paddle {paddle.__version__}")
    layers = nn.Conv2D(3, 16, 3), nn.Hardswish(), nn.Upsample(scale_factor=2), nn.Conv2D(16, 16, 3)
    with tempfile.TemporaryDirectory() as name:
        spec = [InputSpec([None, 3, None, None], name="image")]
        paddle.jit.save(nn.Sequential(*layers), f"{name}/float/inference", spec)
        for target, file in (("onnxruntime", "model.onnx"), ("paddle", "model"), (None, "model")):
            round_trip(Path(name), target, file)


if __name__ == "__main__":
    main()
