"""ONNX Runtime's convolutions on this processor, beside the costs that placement assumes.

Times are nanoseconds for each position of the result, from the runtime's profile on one thread.
"""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from timing import processor

from paddle_qat._config.costs import ONNX_RUNTIME_COSTS, Product

SIDE, RUNS = 48, 9
SHAPES = [
    *(Product(c, 16, 9) for c in (1, 4)),
    *(
        Product(*x)
        for x in ((8, 16), (16, 16), (16, 96), (64, 24), (58, 58), (27, 162), (256, 256))
    ),
    *(Product(c, c, 9) for c in (16, 64)),
    *(Product(c, c, taps, c) for taps in (9, 25) for c in (4, 16, 24, 58, 128)),
    *(Product(c, c, 9, groups) for c, groups in ((64, 8), (128, 32), (256, 4))),
]


def convolution(shape: Product, on_integers: bool) -> bytes:
    width, outputs = math.isqrt(shape.taps), shape.outputs
    weight = np.ones((outputs, shape.inputs // shape.groups, width, width))
    node, options = helper.make_node, {"group": shape.groups, "pads": [width // 2] * 4}
    nodes = [node("Conv", ["x", "w", "b"], ["y"], **options)]
    stored = {"w": weight.astype("f4"), "b": np.zeros(outputs, "f4")}
    if on_integers:
        operands = ["q", "s", "z", "w", "ws", "wz", "s", "z", "b"]
        nodes = [
            node("QuantizeLinear", ["x", "s", "z"], ["q"]),
            node("QLinearConv", operands, ["r"], **options),
            node("DequantizeLinear", ["r", "s", "z"], ["y"]),
        ]
        stored = {"w": weight.astype("i1"), "b": np.zeros(outputs, "i4")}
        stored |= {"s": np.array(0.1, "f4"), "z": np.array(3, "u1")}
        stored |= {"ws": np.full(outputs, 0.01, "f4"), "wz": np.zeros(outputs, "i1")}
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, shape.inputs, SIDE, SIDE])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    tensors = [numpy_helper.from_array(values, name) for name, values in stored.items()]
    graph, opsets = helper.make_graph(nodes, "g", [x], [y], tensors), [helper.make_opsetid("", 21)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def measured(shape: Product, on_integers: bool) -> float:
    options, times = onnxruntime.SessionOptions(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        options.intra_op_num_threads, options.enable_profiling = 1, True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(convolution(shape, on_integers), options)
        for _ in range(RUNS):
            session.run(None, {"x": np.ones([1, shape.inputs, SIDE, SIDE], "f4")})
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            if event["name"].endswith("_kernel_time") and "Conv" in event["args"]["op_name"]:
                times[event["name"]].append(event["dur"])
    return 1000 * sum(map(min, times.values())) / SIDE**2


def main() -> None:
    print(f"{processor()}\n{'Inputs, outputs, taps, groups':32}float  assumed  integers  assumed")
    errors = []
    for shape in SHAPES:
        found = measured(shape, False), measured(shape, True)
        assumed = ONNX_RUNTIME_COSTS.product(shape, is_padded=False)
        columns = (f"{a:10.0f}{b:9.0f}" for a, b in zip(found, assumed))
        print(f"{(*shape,)!s:27}{''.join(columns)}", flush=True)
        errors.append(math.log(found[0] / found[1] * assumed[1] / assumed[0]))
    print(f"The median error of float over integers is {np.expm1(np.median(np.abs(errors))):.0%}.")


if __name__ == "__main__":
    main()
