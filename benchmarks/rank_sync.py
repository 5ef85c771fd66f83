"""What keeping ranges equal adds to a training forward pass on two CPU ranks.

GLOO_SOCKET_IFNAME=lo python -m paddle.distributed.launch --master 127.0.0.1:29500 \\
    --host 127.0.0.1 --nnodes 1 --nproc_per_node 2 benchmarks/rank_sync.py
"""

from __future__ import annotations

import sys
from functools import partial
from unittest import mock

import numpy as np
import paddle
from paddle import distributed, nn
from timing import interleaved, processor, ratio

import paddle_qat


def quantized(sites: int) -> nn.Layer:
    return paddle_qat.quantize(nn.Sequential(*(nn.Linear(64, 64) for _ in range(sites))))


def main() -> None:
    if distributed.get_world_size() < 2:
        sys.exit(__doc__)
    distributed.init_parallel_env()
    print(processor())
    x = paddle.randn([32, 64])
    for sites, rounds in ((10, 200), (1000, 15)):
        synced = quantized(sites)
        with mock.patch.object(distributed, "get_world_size", return_value=1):
            alone = quantized(sites)
        seconds = interleaved({"synced": partial(synced, x), "alone": partial(alone, x)}, rounds)
        added = np.median(seconds["synced"] - seconds["alone"]) * 1e3
        print(f"{sites} sites: {ratio(seconds['synced'], seconds['alone'])}, {added:+.1f} ms")


if __name__ == "__main__":
    main()
