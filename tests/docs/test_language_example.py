"""The language example's path, on a tiny Llama with random weights."""

from itertools import islice

import llama
import numpy as np
import paddle
import pytest
import smollm2
from helpers import relative_error

CONFIG = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}


@pytest.mark.parametrize(("bits", "finetune"), [(8, False), (4, False), (4, True)])
def test_the_file_generates_what_the_model_does(bits, finetune, tmp_path):
    model, windows = llama.Llama(CONFIG).eval(), np.random.randint(0, 96, (12, 1, 24))
    result = smollm2.write_quantized(model, windows, bits, tmp_path / "m.onnx", finetune)
    assert len(result.integer_layers) == 14 and not result.float_layers
    assert result.checked_on != "random inputs"
    decoder, prompt = smollm2.Decoder(tmp_path / "m.onnx"), windows[0, 0, :5].tolist()
    ids = np.array([prompt + list(islice(decoder.generate(prompt), 4))])
    logits = model(paddle.to_tensor(ids)).numpy()
    assert relative_error(decoder.logits(ids), logits) < 0.02
    chosen = np.take_along_axis(logits[0, 4:-1], ids[0, 5:, None], 1)[:, 0]
    assert (chosen > logits[0, 4:-1].max(1) - 0.05 * logits.std()).all()
