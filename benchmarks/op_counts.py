"""The ops that a GPU would launch for each site, counted on the CPU by Paddle's own statistics.

A site's count is what 16 more layers add to a model, over float. Ops that only view memory are
left out, since they launch nothing.
"""

from __future__ import annotations

from collections import Counter
from typing import Any
from unittest.mock import patch

import paddle
from paddle import _C_ops, nn

import paddle_qat
from paddle_qat._paddle import places

VIEWS = ("flatten", "reshape", "slice", "squeeze", "transpose", "unsqueeze")
ONLY_INPUTS, ONLY_WEIGHTS = {"weight_bits": None}, {"activation_bits": None}
CASES = {
    "8-bit activation": (ONLY_INPUTS, True),
    "the same after calibrate": (ONLY_INPUTS | {"calibrates": True}, True),
    "the same in Paddle's recipe": (ONLY_INPUTS | {"recipe": "paddle"}, True),
    "4-bit activation": (ONLY_INPUTS | {"activation_bits": 4}, True),
    "8-bit weight": (ONLY_WEIGHTS, True),
    "4-bit weight": (ONLY_WEIGHTS | {"weight_bits": 4}, True),
    "activation in evaluation": (ONLY_INPUTS, False),
}


def ops_of_a_pass(layers: int, settings: dict[str, Any] | None, training: bool) -> Counter[str]:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
    x = paddle.randn([4, 8])
    if settings is not None:
        paddle_qat.quantize(model, **{k: v for k, v in settings.items() if k != "calibrates"})
    if settings and settings.get("calibrates"):
        paddle_qat.calibrate(model, [x], method="mse")
    x.stop_gradient = False
    for _ in range(2):
        model(x).sum().backward()
    state = model.state_dict()
    for key in (key for key in state if key.endswith("range.state")):
        state[key] = state[key] + paddle.to_tensor([[0.0], [0], [0], [1000]])  # It has settled.
    model.set_state_dict(state)
    model(x).sum().backward()
    model.train() if training else model.eval()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    try:
        paddle.base.core.clear_low_precision_op_list()
        # The statistics miss this one.
        with (
            paddle.set_grad_enabled(training),
            patch.object(_C_ops, "assign_out_", wraps=_C_ops.assign_out_) as writes,
        ):
            y = model(x).sum()
        y.backward() if training else None
        listed = paddle.base.core.get_low_precision_op_list()
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    counts = {op: sum(map(int, text.split(","))) for op, text in listed.items()}
    counts["assign_out_"] = writes.call_count
    return Counter({op: count for op, count in counts.items() if not op.startswith(VIEWS)})


def count(settings: dict[str, Any], training: bool) -> tuple[float, float]:
    """The ops for each site, and those that a pass spends once."""
    few, many = (
        sum(ops_of_a_pass(n, settings, training).values())
        - sum(ops_of_a_pass(n, None, training).values())
        for n in (16, 32)
    )
    return (many - few) / 16, 2 * few - many


def main() -> None:
    places.is_on_cpu = lambda x: False
    print(f"{'Forward and backward':30}each site  each pass")
    for name, case in CASES.items():
        print("{:30}{:9.1f}{:11.0f}".format(name, *count(*case)))


if __name__ == "__main__":
    main()
