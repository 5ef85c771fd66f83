"""RapidOCR's whole pipeline on our files, beside those of ONNX Runtime's quantizer and of NNCF.

It takes the flags of ``./run ppocr PICTURES``, after a run of that has written our files. The peers
learn from the same batches. NNCF joins in after ``pip install nncf``, and runs in OpenVINO.
"""

from __future__ import annotations

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from pretrained import nncf_file, openvino_predictor
from timing import processor

import paddle_qat

# These are found through the path that ``pretrained`` adds.
import ppocr  # isort: skip
from ppocr_pictures import prepare  # isort: skip
from ppocr_pipeline import Pipeline, compare  # isort: skip
from runtime_peer import quantize_with_runtime  # isort: skip


def main() -> None:
    options = ppocr.parse(None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        task = prepare(options, folder)
        ours = {
            k: (options.output or Path("ppocr_int8")) / k / "inference.onnx" for k in task.models
        }
        floats = {kind: folder / f"{kind}.onnx" for kind in task.models}
        theirs, nncf = {}, Pipeline(task.float_files, task.line_shapes)
        for kind, model in task.models.items():
            source, theirs[kind] = floats[kind], folder / f"{kind}_peer.onnx"
            paddle_qat.export(model, source, metadata=task.metadata[kind])
            batches = [batch for feeds in task.learning[kind] for batch in feeds.values()]
            quantize_with_runtime(source, theirs[kind], batches)
            if find_spec("nncf"):
                predict = openvino_predictor(nncf_file(source, folder / f"{kind}.xml", batches))
                nncf.replace(kind, lambda batch, predict=predict: [predict(batch)])
        files = {"Our float export": floats, "RapidOCR's float files": task.float_files}
        files |= {"paddle_qat": ours, "ONNX Runtime's quantizer": theirs}
        pipelines = {name: Pipeline(each, task.line_shapes) for name, each in files.items()}
        pipelines |= {"NNCF, in OpenVINO": nncf} if find_spec("nncf") else {}
        print(processor())
        print(compare(pipelines, task.pictures, task.held_out["rec"]))


if __name__ == "__main__":
    main()
