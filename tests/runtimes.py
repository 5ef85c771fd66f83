"""Running an exported file in its target's real runtime. Its inputs are called x and ids."""

import onnxruntime

from paddle_qat._export.paddle.json_format import run_paddle
from paddle_qat._export.runners.isolated import run_apart


def run_file(target, path, inputs):
    return run_outputs(target, path, inputs)[0]


def run_outputs(target, path, inputs):
    """Without a target, the file is a ``.json`` one."""
    feeds = [x.numpy() for x in inputs]
    named = dict(zip(("x", "ids"), feeds))
    if target is None:
        return run_paddle(path, feeds)
    if target == "paddle":
        files = [f"{path}.pdmodel", f"{path}.pdiparams"]
        return run_apart("paddle_on_integers", files, feeds, str(path.parent))[0]
    if target == "openvino":
        return run_apart("openvino", str(path), named)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if target == "tensorrt":  # Only its arithmetic can be run here.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, named)
