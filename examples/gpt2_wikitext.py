"""Quantize DistilGPT2, built from stock Paddle layers, and measure its perplexity on a text.

The first part of the text calibrates; perplexity is measured on what follows.
The weights are distilbert/distilgpt2, from Hugging Face.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from paddle import nn
from safetensors.numpy import load_file
from text_windows import WINDOW, perplexity, positive, read_windows

import paddle_qat

MODEL = "distilbert/distilgpt2"
WIDTH, VOCABULARY, LONGEST = 768, 50257, 1024


class Gpt2(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.LayerList(
            nn.TransformerEncoderLayer(WIDTH, 12, 3072, 0.0, "gelu", normalize_before=True)
            for _ in range(6)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        places = paddle.arange(paddle.shape(ids)[1])
        causal = places.unsqueeze(0) <= places.unsqueeze(1)
        hidden = self.tokens(ids) + self.positions(places.unsqueeze(0))
        for block in self.blocks:
            hidden = block(hidden, causal)
        hidden = self.norm(hidden)
        return paddle.matmul(hidden, self.tokens.weight, transpose_y=True)


def load_gpt2() -> Gpt2:
    source = load_file(hf_hub_download(MODEL, "model.safetensors"))
    source = {key.removeprefix("transformer."): value for key, value in source.items()}
    state = {"tokens.weight": source["wte.weight"], "positions.weight": source["wpe.weight"]}
    names = {
        "ln_1": "norm1",
        "ln_2": "norm2",
        "attn.c_proj": "self_attn.out_proj",
        "mlp.c_fc": "linear1",
        "mlp.c_proj": "linear2",
    }
    for kind in ("weight", "bias"):
        state[f"norm.{kind}"] = source[f"ln_f.{kind}"]
        for index in range(6):
            for theirs, ours in names.items():
                state[f"blocks.{index}.{ours}.{kind}"] = source[f"h.{index}.{theirs}.{kind}"]
            thirds = np.split(source[f"h.{index}.attn.c_attn.{kind}"], 3, axis=-1)
            for letter, third in zip("qkv", thirds):
                state[f"blocks.{index}.self_attn.{letter}_proj.{kind}"] = third.copy()
    model = Gpt2()
    if (unmatched := model.set_state_dict(state)) != ([], []):
        raise ValueError(f"The weights do not fit the model: {unmatched}")
    model.eval()
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text, such as WikiText-2's validation split")
    add("--weight-bits", type=int, choices=range(1, 17), default=8, metavar="1..16")
    add("--adapt-weights", action="store_true", help="round the weights to suit the text")
    add("--windows", type=positive, default=40, help=f"runs of {WINDOW} tokens to score")
    add("--calibration-windows", type=positive, default=64)
    add("--output", type=Path, help="export to this .onnx file, and score that too")
    add("--report", type=Path, help="write a report to this .html or .json file")
    options = parser.parse_args(argv)
    if options.output and options.output.suffix != ".onnx":
        parser.error("--output must end in .onnx")
    if options.report and options.report.suffix not in (".html", ".json"):
        parser.error("--report must end in .html or .json")
    windows = read_windows(options.text, options.calibration_windows + options.windows, MODEL)
    calibration, scored = np.split(windows, [options.calibration_windows])

    model = load_gpt2()
    in_float = perplexity(lambda ids: model(paddle.to_tensor(ids)), scored, "float")
    print(f"float perplexity: {in_float:.2f}")

    example, bits = calibration[0, :, :16], options.weight_bits
    target = "onnxruntime" if 2 <= bits <= 8 else None
    paddle_qat.quantize(model, example, target=target, recipe="transformer", weight_bits=bits)
    if options.adapt_weights:
        paddle_qat.calibrate(model, list(calibration), adapt_weights=True)
    sites = paddle_qat.summary(model).to_dict()["sites"]
    print(f"quantized weight tensors: {sum(site['role'] == 'weight' for site in sites)}")
    quantized = perplexity(lambda ids: model(paddle.to_tensor(ids)), scored, "quantized")
    print(f"quantized perplexity: {quantized:.2f} ({quantized / in_float - 1:+.1%})")

    if options.report:
        paddle_qat.summary(model, [calibration[0, :, :64]]).save(options.report)
    if options.output:
        import onnxruntime

        spec = [paddle.static.InputSpec([None, None], "int64", "ids")]
        print(paddle_qat.export(model, options.output, spec, inputs=calibration[0, :, :32]))
        session = onnxruntime.InferenceSession(str(options.output))
        exported = perplexity(lambda ids: session.run(None, {"ids": ids})[0], scored, "exported")
        print(f"exported perplexity: {exported:.2f} ({exported / quantized - 1:+.2%} of quantized)")


if __name__ == "__main__":
    main()
