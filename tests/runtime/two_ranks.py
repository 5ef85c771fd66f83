"""Run by test_ranks.py, as one rank and as two. Each rank saves what it computed."""

import pickle
import sys
from pathlib import Path

import numpy as np
import paddle
from helpers import calibrate_plainly, state_of
from paddle import distributed, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from versions import let_modes_chain

import paddle_qat
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, AqtGrid, GetBounds, IntGrid, Learned, Quantizer

let_modes_chain()

RANK, RANKS = distributed.get_rank(), distributed.get_world_size()
BATCHES = np.random.default_rng(0).standard_normal((4, 16, 6)).astype("float32")
BATCHES[:, 8:] *= 3  # The ranks' halves have different ranges.
SETTINGS = {
    "default": {},
    "paddle": {"recipe": "paddle"},
    "learned": {"weight_bits": 4, "activation_bits": 4},
    "delayed": {"activation_bits": 4, "quant_delay": 3},
    "PACT": {"act_preprocess_layer": PACT(None)},
    "DSQ": {"activation_bits": 4, "act_quantize_layer": DSQ},
    "GetBounds": {"act_quantize_layer": Quantizer(AqtGrid(8), GetBounds(), per_channel=True)},
}


def own_part(batch):
    return paddle.to_tensor(np.split(batch, RANKS)[RANK])


def new_model():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def trained(model, batches, wrap):
    parallel = wrap(model)
    optimizer = paddle.optimizer.SGD(1e-2, parameters=model.parameters())
    states = []
    for batch in batches:
        parallel(own_part(batch)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        states.append(state_of(model))
    return states


def data_parallel(model):
    return paddle.DataParallel(model, find_unused_parameters=True) if RANKS > 1 else model


def count_collectives(action):
    calls, originals = (
        [],
        {
            name: getattr(distributed, name)
            for name in ("all_gather", "all_gather_object", "all_reduce")
        },
    )
    for name, original in originals.items():
        setattr(
            distributed,
            name,
            lambda *args, call=original, **kwargs: calls.append(1) or call(*args, **kwargs),
        )
    action()
    for name, original in originals.items():
        setattr(distributed, name, original)
    return len(calls)


def replicas(wrap):
    results = {}
    for name, settings in SETTINGS.items():
        results[name] = trained(paddle_qat.quantize(new_model(), **settings), BATCHES, wrap)
        model = paddle_qat.quantize(new_model(), **settings)
        paddle_qat.calibrate(model, map(own_part, BATCHES), adapt_weights=name == "learned")
        results[f"{name} calibrated"] = [state_of(model)]
    model = paddle_qat.quantize(new_model())
    calibrate_plainly(model, map(own_part, BATCHES), method="mse")
    results["plainly calibrated"] = [state_of(model)]
    model = paddle_qat.slim.QAT(
        {"activation_quantize_type": "range_abs_max", "window_size": 2}
    ).quantize(new_model())
    results["window"] = trained(model, BATCHES, wrap)
    model = paddle.jit.to_static(paddle_qat.quantize(new_model()), full_graph=True)
    results["static"] = trained(model, BATCHES, wrap)

    model, spoiled = paddle_qat.quantize(new_model(), activation_bits=4), BATCHES[0].copy()
    spoiled[8:] = np.nan
    model(own_part(spoiled))
    results["NaN"] = [state_of(model)]
    norm = nn.BatchNorm1D(6)
    results["re-estimated"] = [
        state_of(paddle_qat.reestimate_batch_norm(norm, map(own_part, BATCHES)))
    ]

    deep = paddle_qat.quantize(nn.Sequential(*(nn.Linear(6, 6) for _ in range(20))))
    collectives = count_collectives(lambda: deep(own_part(BATCHES[0])))
    if RANK == 0:
        deep.eval()(own_part(BATCHES[0]))  # This would hang if evaluation communicated.
    return {"states": results, "collectives": collectives}


class Copied(paddle.autograd.PyLayer):
    """Paddle's two tensor-parallel ops have no CPU kernels. These do the same over gloo."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient)


class Summed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return summed(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def summed(x):
    x = x.clone()
    distributed.all_reduce(x)
    return x


def finetuned():
    """Each rank has batches of its own, and one has more."""
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 3))
    random, probe = np.random.default_rng(RANK), paddle.randn([64, 6])
    batches = [random.standard_normal((16, 6)).astype("float32") for _ in range(6 + 3 * RANK)]
    wanted = model(probe).numpy()

    def closeness(other):
        return -np.linalg.norm(other(probe).numpy() - wanted) / np.linalg.norm(wanted)

    # Unequal shares of features in unlike units, of which only one rank has an odd batch.
    unlike = paddle_qat.quantize(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3)), probe)
    sizes = np.logspace(-2, 2, 6, dtype="float32")
    paddle_qat.calibrate(unlike, [x * sizes for x in batches + [batches[0] * 1e4] * RANK])
    paddle_qat.quantize(model, probe, target="onnxruntime", weight_bits=3)
    wrapped = paddle.DataParallel(model) if RANKS > 1 else model
    result = paddle_qat.finetune(wrapped, batches, steps=12, metric=closeness, max_drop=0.1)
    state = state_of(nn.LayerList([model, unlike]))
    return {"result": (result.error, result.budget_met, repr(result.rules)), "state": state}


def shards():
    """A column- and a row-parallel layer, with the parts of the same two whole weights."""
    first, second = np.random.default_rng(1).standard_normal((2, 6, 8)).astype("float32")
    results = {}
    per_tensor = Quantizer(IntGrid(4), Learned())
    for name, settings in {
        "default": {},
        "paddle": {"recipe": "paddle"},
        "learned": {"weight_bits": 4, "activation_bits": 4},
        "per tensor": {"weight_quantize_layer": per_tensor},
    }.items():
        layers = nn.Linear(6, 8, bias_attr=False), nn.Linear(8, 6, bias_attr=False)
        if RANKS > 1:
            mp_ops._c_identity = lambda x, **options: Copied.apply(x)
            mp_ops._mp_allreduce = lambda x, **options: Summed.apply(x)
            parallel = fleet.meta_parallel
            layers = (
                parallel.ColumnParallelLinear(6, 8, has_bias=False, gather_output=False),
                parallel.RowParallelLinear(8, 6, has_bias=False, input_is_parallel=True),
            )
        layers[0].weight.set_value(np.split(first, RANKS, 1)[RANK].copy())
        layers[1].weight.set_value(np.split(second.T, RANKS, 0)[RANK].copy())
        model = paddle_qat.quantize(nn.Sequential(*layers), **settings)
        optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
        results[name] = []
        for batch in BATCHES:
            y = model(paddle.to_tensor(batch))
            y.square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            results[name].append(y.numpy())
        # Shards get no compensated rounding, and each has gradients of its own.
        calibrate_plainly(model, list(BATCHES), method="minmax")
        results[name].append(model.eval()(paddle.to_tensor(BATCHES[0])).numpy())
    return results


def main(kind, folder):
    wrap = data_parallel
    if RANKS > 1 and kind in ("DataParallel", "finetune"):
        distributed.init_parallel_env()
    elif RANKS > 1:
        strategy = fleet.DistributedStrategy()
        degrees = (1, 2) if kind == "shards" else (2, 1)
        strategy.hybrid_configs = dict(zip(("dp_degree", "mp_degree"), degrees))
        strategy.find_unused_parameters = True
        fleet.init(is_collective=True, strategy=strategy)
        wrap = fleet.distributed_model
    jobs = {"shards": shards, "finetune": finetuned}
    results = jobs[kind]() if kind in jobs else replicas(wrap)
    (Path(folder) / f"{RANK}-of-{RANKS}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
