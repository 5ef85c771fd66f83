"""The route of ``paddle-qat`` on trained models: agreement, floor, speed, minutes and memory.

Each model runs in a process of its own. A draw takes other pictures to learn from, and all draws
are judged on the same held-out ones. Float's pass over those is not in a draw's minutes.

The column of speed is export's own, over the same graph in float with its folds. A second line has
one interleaved run of the file, ONNX Runtime's quantizer and the float files that a user can have.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from timing import interleaved, processor, ratio
from zoo_models import MODELS, Entry

import paddle_qat
from paddle_qat._command.progress import Progress
from paddle_qat._command.route import Attempt, Route, Settings
from paddle_qat._command.split import split_examples
from paddle_qat._config.targets import TARGETS
from paddle_qat._export.onnx.files import optimized_graph, timed_session
from paddle_qat._pictures.files import read_characters

# This is found through the path that ``zoo_models`` adds.
from runtime_peer import quantize_with_runtime  # isort: skip

ROUNDS = 25
HEADER = (
    f"{'model':14}draw  agreement   floor  speed   size  float Muls  minutes    GB  method; details"
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    text = f"of {', '.join(MODELS)}, or folders of your own; default: all"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=text)
    default = os.environ.get("PADDLE_QAT_DATA", Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--data", type=Path, default=default, help="has the named models' pictures")
    parser.add_argument("--pictures", type=Path, help="for your folders; default: the photos")
    parser.add_argument("--config", help="for your folders, if they have none")
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--calibrate", dest="finetunes", action="store_false", default=None)
    work.add_argument("--finetune", dest="finetunes", action="store_true", default=None)
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--learn", type=int, metavar="N", help="the most pictures to learn from")
    parser.add_argument("--judge", type=int, metavar="N", help="the most pictures to judge on")
    parser.add_argument("--target", choices=TARGETS, default="onnxruntime")
    parser.add_argument("--weight-bits", type=int, default=8)
    parser.add_argument("--activation-bits", type=int, default=8)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files")
    parser.add_argument("--progress", action="store_true")
    return parser.parse_args()


def entry_of(name: str, options: argparse.Namespace) -> Entry:
    if name in MODELS:
        return MODELS[name](options.data)
    pictures = options.pictures or options.data / "imagenet-500"
    return Entry(Path(name), pictures, config=options.config)


def float_muls(attempt: Attempt, target: str) -> str:
    """Those of the file, and for ONNX Runtime those that are left once it has optimised it."""
    if (path := attempt.result.files[0]).suffix != ".onnx":
        return ""
    nodes = onnx.load(path).graph.node
    rounded = {x.output[0] for x in nodes if x.op_type == "DequantizeLinear"}
    written = sum(x.op_type == "Mul" and not rounded.issuperset(x.input) for x in nodes)
    if target != "onnxruntime":
        return str(written)
    return f"{written} ({sum(x.op_type == 'Mul' for x in optimized_graph(path).all_nodes())})"


def speeds(route: Route, ours: Path, entry: Entry, scratch: Path) -> str:
    feeds, files = route.split.reporting[0].feeds(), {"ours": ours}
    files |= {"float": scratch / "float.onnx", "its quantizer": scratch / "peer.onnx"}
    files |= {"published": entry.float_file} if entry.float_file else {}
    paddle_qat.export(route.model, files["float"], inputs=feeds)
    quantize_with_runtime(files["float"], files["its quantizer"], [feeds])
    runs = {kind: partial(timed_session(path).run, None, feeds) for kind, path in files.items()}
    seconds = interleaved(runs, ROUNDS)
    found = [f"{x} {ratio(seconds['float'], seconds[x])}" for x in ("ours", "its quantizer")]
    if entry.float_file:
        found.append(f"ours over RapidOCR's file {ratio(seconds['published'], seconds['ours'])}")
    shape = max((x.shape for x in feeds.values()), key=np.prod)
    return f"{'':14}over our float export, at {'x'.join(map(str, shape))}: {'; '.join(found)}"


def run_model(name: str, options: argparse.Namespace) -> None:
    entry = entry_of(name, options)
    model = paddle_qat.load_inference_model(entry.folder)
    batches = paddle_qat.load_pictures(model, entry.pictures, config=entry.config)
    held_out = entry.held_out and paddle_qat.load_pictures(
        model, entry.held_out, config=entry.config
    )
    split = split_examples(batches.examples, held_out and held_out.examples)
    split = split._replace(reporting=split.reporting[: options.judge])
    meaning = batches.meaning
    if entry.characters:
        meaning = replace(meaning, labels=read_characters(entry.characters))
    bits = options.weight_bits, options.activation_bits
    settings = Settings(options.target, *bits, entry.task, options.finetunes)
    pool, count, agreements = split.learning + split.choosing, len(split.learning), []
    with Progress(f"{name}: ", not options.progress) as progress:
        route = Route(entry.folder, meaning, split, settings, progress)
        for draw in range(options.draws):
            drawn = [pool[i] for i in np.random.default_rng(draw).permutation(len(pool))]
            route.split = split._replace(
                learning=drawn[:count][: options.learn], choosing=drawn[count:]
            )
            with tempfile.TemporaryDirectory() as scratch:
                start, label = time.monotonic(), Path(name).name
                best, verdict = route.run(Path(options.keep or scratch, label, str(draw)))
                minutes, muls = (time.monotonic() - start) / 60, float_muls(best, options.target)
                result, peak = best.result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                is_timed = options.target == "onnxruntime" and not draw
                timings = [speeds(route, result.files[0], entry, Path(scratch))] if is_timed else []
            details = (f"{key} {value:.3f}" for key, value in verdict.details.items())
            kernels = f"{len(result.integer_layers)} integer and {len(result.float_layers)} float"
            print(
                f"{label[:14]:14}{draw:4}  {verdict.agreement:5.1%} ±{100 * verdict.margin:3.1f}"
                f"{route.reporting.floor.agreement:7.1%}{result.speed or np.nan:7.2f}"
                f"{result.size / result.float_size:7.2f}{muls:>12}{minutes:9.1f}"
                f"{peak / (2**30 if sys.platform == 'darwin' else 2**20):6.1f}  "
                + "; ".join((best.method, f"{kernels} layers", *details)),
                *timings,
                sep="\n",
                flush=True,
            )
            agreements.append(verdict.agreement)
    if options.draws > 1:
        print(f"{label[:13]:13}worst  {min(agreements):5.1%}", flush=True)


def main() -> None:
    options, has_failed = parse(), False
    print(processor(), HEADER, sep="\n", flush=True)
    for name in options.models or MODELS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            if error := pool.submit(run_model, name, options).exception():
                print(f"{name} failed: {error.__cause__ or error}", flush=True)
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
