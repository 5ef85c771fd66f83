"""A Llama decoder in stock Paddle layers, which knows nothing of quantization, and its weights."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from paddle import Tensor, nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from safetensors import deserialize

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Norm(nn.Layer):
    def __init__(self, config: dict) -> None:
        super().__init__()
        ones = nn.initializer.Constant(1)
        self.weight = self.create_parameter([config["hidden_size"]], default_initializer=ones)
        self.epsilon = config["rms_norm_eps"]

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.epsilon))


def linears(owner: nn.Layer, **sizes: tuple[int, int]) -> None:
    for name, (inputs, outputs) in sizes.items():
        owner.add_sublayer(f"{name}_proj", nn.Linear(inputs, outputs, bias_attr=False))


class GroupedAttention(nn.Layer):
    def __init__(self, config: dict) -> None:
        super().__init__()
        width, heads = config["hidden_size"], config["num_attention_heads"]
        self.groups, self.size = config["num_key_value_heads"], width // heads
        self.sharing, narrow = heads // self.groups, self.groups * self.size
        linears(self, q=(width, width), k=(width, narrow), v=(width, narrow), o=(width, width))

    def forward(self, x: Tensor, turn: list[Tensor], mask: Tensor, cache: list[Tensor]) -> tuple:
        queries = self.turned(self.heads(self.q_proj(x), self.sharing), turn)
        keys = paddle.concat([cache[0], self.turned(self.heads(self.k_proj(x), 1), turn)], 3)
        values = paddle.concat([cache[1], self.heads(self.v_proj(x), 1)], 3)
        scores = paddle.matmul(queries, keys, transpose_y=True) / self.size**0.5
        mixed = paddle.matmul(F.softmax(scores + mask), values).transpose([0, 3, 1, 2, 4])
        width = self.groups * self.sharing * self.size
        return self.o_proj(mixed.reshape([0, 0, width])), [keys, values]

    def heads(self, x: Tensor, count: int) -> Tensor:
        """``[batch, group, head, position, feature]``."""
        return x.reshape([0, 0, self.groups, count, self.size]).transpose([0, 2, 3, 1, 4])

    def turned(self, x: Tensor, turn: list[Tensor]) -> Tensor:
        (cos, sin), (real, imaginary) = turn, x.chunk(2, -1)
        return paddle.concat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)


class GatedMlp(nn.Layer):
    def __init__(self, config: dict) -> None:
        super().__init__()
        widening = config["hidden_size"], config["intermediate_size"]
        linears(self, gate=widening, up=widening, down=widening[::-1])

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(x) * F.silu(self.gate_proj(x)))


class DecoderLayer(nn.Layer):
    def __init__(self, config: dict) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(config), GroupedAttention(config)
        self.post_attention_layernorm, self.mlp = Norm(config), GatedMlp(config)

    def forward(self, x: Tensor, turn: list[Tensor], mask: Tensor, cache: list[Tensor]) -> tuple:
        attended, cache = self.self_attn(self.input_layernorm(x), turn, mask, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nn.Layer):
    """``config`` has the keys of Hugging Face's ``config.json``. The head is the embedding."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.LayerList(DecoderLayer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = Norm(config)
        self.groups, self.size = self.layers[0].self_attn.groups, self.layers[0].self_attn.size
        speeds = float(config["rope_theta"]) ** np.linspace(0, -1, self.size // 2, endpoint=False)
        self.register_buffer("speeds", paddle.to_tensor(speeds, "float32"), persistable=False)

    def forward(self, ids: Tensor, cache: list[Tensor] | None = None) -> Tensor | list[Tensor]:
        """The logits. Given each layer's keys and values, it returns those too, extended."""
        past = cache
        if cache is None:
            past = (
                [paddle.zeros([ids.shape[0], self.groups, 1, 0, self.size])] * 2 * len(self.layers)
            )
        start = paddle.shape(past[0])[3]
        known = paddle.arange(start + paddle.shape(ids)[1]).astype("float32")
        new = known[start:].unsqueeze(1)
        turn = [paddle.cos(new * self.speeds), paddle.sin(new * self.speeds)]
        x, mask, extended = self.embed_tokens(ids), (known > new).astype("float32") * -1e9, []
        for index, layer in enumerate(self.layers):
            x, own = layer(x, turn, mask, past[2 * index : 2 * index + 2])
            extended += own
        logits = paddle.matmul(self.norm(x), self.embed_tokens.weight, transpose_y=True)
        return logits if cache is None else [logits, *extended]

    def spec_with_cache(self) -> list:
        shape = [None, self.groups, 1, None, self.size]
        cache = [InputSpec(shape, "float32", f"past_{i}") for i in range(2 * len(self.layers))]
        return [InputSpec([None, None], "int64", "ids"), cache]

    def output_names(self) -> list[str]:
        return ["logits", *(f"present_{i}" for i in range(2 * len(self.layers)))]


def load(repository: str = SMOLLM2) -> Llama:
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    model = Llama(config)
    stored = dict(deserialize(Path(hf_hub_download(repository, "model.safetensors")).read_bytes()))
    for name, parameter in model.named_parameters():
        entry = stored.pop(f"model.{name}")
        if entry["dtype"] != "BF16":
            raise ValueError(f"{repository} stores {entry['dtype']}, but only BF16 is read here.")
        halves = np.frombuffer(entry["data"], np.uint16).reshape(entry["shape"])
        values = (halves.astype(np.uint32) * 65536).view(np.float32)
        parameter.set_value(values.T.copy() if name.endswith("_proj.weight") else values)
    model.eval()
    return model
