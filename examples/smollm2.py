"""Quantize SmolLM2 as it is, export it with its KV cache, and generate text from the file.

The weights are HuggingFaceTB/SmolLM2-135M-Instruct, from Hugging Face.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import llama
import numpy as np
import onnxruntime
from text_windows import positive, read_windows, tokenizer_of

import paddle_qat


class Decoder:
    """An exported file, with its cache."""

    def __init__(self, path: Path, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(str(path), options)
        inputs = self._session.get_inputs()[1:]
        self._empty = {x.name: np.zeros((1, x.shape[1], 1, 0, x.shape[4]), "f4") for x in inputs}

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self._session.run(["logits"], {"ids": ids, **self._empty})[0]

    def generate(self, ids: list[int]) -> Iterator[int]:
        """The likeliest token each time, without end."""
        cache = self._empty
        while True:
            logits, *present = self._session.run(None, {"ids": np.array([ids], "int64"), **cache})
            ids, cache = [int(logits[0, -1].argmax())], dict(zip(cache, present))
            yield ids[0]


def write_quantized(
    model: llama.Llama, windows: np.ndarray, bits: int, path: Path, finetune: bool = False
) -> paddle_qat.ExportResult:
    example = windows[0, :, :16]
    paddle_qat.quantize(
        model, example, target="onnxruntime", recipe="transformer", weight_bits=bits
    )
    if finetune:
        print(paddle_qat.finetune(model, list(windows)))
    else:
        paddle_qat.calibrate(model, list(windows))
    return paddle_qat.export(
        model, path, model.spec_with_cache(), output_names=model.output_names()
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text to calibrate on")
    add("--weight-bits", type=int, choices=(4, 8), default=4)
    add("--calibration-windows", type=positive, default=64)
    add("--finetune", action="store_true", help="use finetune in place of calibrate")
    add("--output", type=Path, default=Path("smollm2.onnx"))
    add("--prompt", default="The capital of France is")
    add("--tokens", type=positive, default=32)
    options = parser.parse_args(argv)
    if options.output.suffix != ".onnx" or not options.prompt:
        parser.error("--output must end in .onnx, and --prompt must not be empty")
    windows = read_windows(options.text, options.calibration_windows, llama.SMOLLM2)
    bits, path = options.weight_bits, options.output
    print(write_quantized(llama.load(), windows, bits, path, options.finetune))
    tokenizer = tokenizer_of(llama.SMOLLM2)
    tokens = Decoder(path).generate(list(tokenizer.encode(options.prompt).ids))
    print(options.prompt + tokenizer.decode(list(islice(tokens, options.tokens))))


if __name__ == "__main__":
    main()
