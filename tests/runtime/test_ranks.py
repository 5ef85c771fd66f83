"""Two real processes over gloo, on the loopback address, beside one."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import two_ranks
from helpers import assert_close, assert_same, relative_error

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launch is set up for Linux")


RANGES_AND_WEIGHTS = ("state", "bound", "alpha", "start", "weight", "window")


def is_exact(name, key):
    """In training, deeper ranges see tensors that each rank rounded with its own half's range."""
    if name in ("plainly calibrated", "re-estimated"):
        return True
    return (
        key.startswith("0.input_site")
        and key.endswith(("state", "start", "window"))
        and "PACT" not in name
        and "calibrated" not in name
    )


def launch(kind, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "paddle.distributed.launch", "--master", f"127.0.0.1:{port}"]
    command += ["--host", "127.0.0.1", "--nnodes", "1", "--nproc_per_node", "2"]
    command += ["--log_dir", folder / "logs", Path(two_ranks.__file__), kind, folder]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(str(Path(__file__).parents[depth]) for depth in (1, 2)),
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    two_ranks.main(kind, folder)
    return [pickle.loads((folder / name).read_bytes()) for name in ("0-of-2", "1-of-2", "0-of-1")]


@pytest.mark.parametrize("kind", ["DataParallel", pytest.param("fleet", marks=pytest.mark.slow)])
def test_two_ranks_on_half_batches_are_one_rank_on_whole_ones(kind, tmp_path):
    first, second, alone = launch(kind, tmp_path)
    assert (first["collectives"], alone["collectives"]) == (1, 0)
    for name, states in alone["states"].items():
        for step, whole in enumerate(states):
            for key, value in whole.items():
                ours, theirs = (rank["states"][name][step][key] for rank in (first, second))
                where = f"{name}, step {step}, {key}"
                np.testing.assert_array_equal(ours, theirs, err_msg=where)
                assert np.isfinite(ours).all(), where
                if name.startswith("GetBounds"):  # It averages the replicas' extremes.
                    ours, value = ours[:3], value[:3]
                if is_exact(name, key):
                    np.testing.assert_allclose(ours, value, rtol=1e-4, atol=1e-6, err_msg=where)
                elif name.endswith("calibrated") and "input_site" in key:
                    continue  # Each rank weighs its errors by random projections of its own.
                elif key.endswith(RANGES_AND_WEIGHTS) and value.any():
                    # Ranks hold out other examples, and so may choose another width for a weight.
                    is_chosen = name == "learned calibrated" and "weight_site" in key
                    assert relative_error(ours, value) < (0.4 if is_chosen else 0.1), where


def test_shards_compute_what_the_whole_layers_do(tmp_path):
    first, second, alone = launch("shards", tmp_path)
    for name, outputs in alone.items():
        assert_same(first[name], second[name])
        assert_close(first[name], outputs, atol=1e-3)


def test_two_ranks_finetune_to_one_model(tmp_path):
    first, second, _ = launch("finetune", tmp_path)
    assert first["result"] == second["result"]
    assert first["result"][0] < 0.5
    assert first["result"][1]
    for key, value in first["state"].items():
        assert_same(value, second["state"][key])
