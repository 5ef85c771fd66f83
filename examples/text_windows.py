"""A text as windows of tokens, and a language model's perplexity on them."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import tqdm

WINDOW = 256


def tokenizer_of(repository: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    # From version 1 on, a tokenizer is compiled before use.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_windows(path: Path, count: int, repository: str) -> np.ndarray:
    """The text's first ``count`` runs of tokens, each a batch of one."""
    try:
        data = path.read_bytes()
        is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = "\n".join(data.decode("utf-16" if is_wide else "utf-8-sig").splitlines())
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {path} as UTF-8 text: {error}")
    ids = tokenizer_of(repository).encode(text).ids
    if len(ids) < count * WINDOW:
        sys.exit(
            f"error: {path} has {len(ids)} tokens, but {count * WINDOW} are needed. "
            "Give a longer text, or lower --windows and --calibration-windows."
        )
    return np.array(ids[: count * WINDOW], "int64").reshape(count, 1, WINDOW)


@paddle.no_grad()
def perplexity(predict: Callable[[np.ndarray], object], windows: np.ndarray, title: str) -> float:
    losses = []
    for ids in tqdm(windows, title, leave=False, mininterval=1):
        logits, wanted = paddle.to_tensor(predict(ids))[0, :-1], paddle.to_tensor(ids[0, 1:])
        losses.append(paddle.nn.functional.cross_entropy(logits, wanted).item())
    return math.exp(np.mean(losses))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)
