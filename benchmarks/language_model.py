"""SmolLM2's files in ONNX Runtime: perplexity, size, memory and decoding speed, with every default.

The start of TEXT calibrates, and what follows is scored. OTHER is a text of another kind. Each file
is made in a process of its own, whose peak memory is reported. Files in FOLDER are used again.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from timing import interleaved, processor, ratio

import paddle_qat

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import llama
from smollm2 import Decoder, write_quantized
from text_windows import perplexity, read_windows

KINDS = ("float", "peer", "8", "4", "4-finetune")


def megabytes(key: str) -> int:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def write_peer(source: Path, path: Path) -> None:
    """ONNX Runtime's own 4-bit quantizer, on the products and the table."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = onnxruntime.SessionOptions()  # It takes the head only once that is a constant.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(str(source), options)
    settings = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(str(path), **settings)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def make(kind: str, path: Path, windows: np.ndarray) -> None:
    start = time.perf_counter()
    if kind == "peer":
        write_peer(path.with_stem("float"), path)
    elif kind == "float":
        model = llama.load()
        paddle_qat.export(model, path, model.spec_with_cache(), output_names=model.output_names())
    else:
        print(write_quantized(llama.load(), windows, int(kind[0]), path, "finetune" in kind))
    cost = {"minutes": round((time.perf_counter() - start) / 60, 1), "MB": megabytes("VmHWM")}
    path.with_suffix(".json").write_text(json.dumps(cost))


def memory_to_decode(path: Path) -> int:
    before = megabytes("VmRSS")
    tokens = Decoder(path, 1).generate([1])
    list(islice(tokens, 16))
    return megabytes("VmRSS") - before


def apart(function: partial) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "other", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS[1:], default=KINDS[1:])
    parser.add_argument("--calibration-windows", type=int, default=64)
    parser.add_argument("--windows", type=int, default=24)
    options = parser.parse_args()
    count = options.calibration_windows
    learn, scored = np.split(
        read_windows(options.text, count + options.windows, llama.SMOLLM2), [count]
    )
    texts = scored, read_windows(options.other, options.windows // 3, llama.SMOLLM2)
    paths = {kind: options.folder / f"{kind}.onnx" for kind in ("float", *options.kinds)}
    for kind, path in paths.items():
        if not path.with_suffix(".json").exists():
            apart(partial(make, kind, path, learn))

    decoders = {kind: Decoder(path, 1) for kind, path in paths.items()}
    streams = {kind: each.generate(scored[0, 0, :32].tolist()) for kind, each in decoders.items()}
    seconds = interleaved({kind: partial(next, each) for kind, each in streams.items()}, 64)
    print(f"{processor()}\nkind, perplexities, file MB, memory MB, decoding over float, to make")
    for kind, path in paths.items():
        scores = (f"{perplexity(decoders[kind].logits, text, kind):.2f}" for text in texts)
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        sizes = f"{size / 1e6:.0f}", apart(partial(memory_to_decode, path))
        speed, cost = ratio(seconds["float"], seconds[kind]), path.with_suffix(".json").read_text()
        print(kind, *scores, *sizes, speed, cost, sep="  ", flush=True)


if __name__ == "__main__":
    main()
