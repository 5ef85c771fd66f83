"""The other end of ``predictor``. It is run as a script, and imports nothing of the package."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from typing import Any

_IDLE_SECONDS = 20


def run(files: list[str], feeds: list[Any], onednn: bool) -> list[Any]:
    from paddle import inference

    config = inference.Config(*files)
    config.disable_glog_info()
    if not onednn:
        # Paddle 3.0 knows it by its older name.
        (getattr(config, "disable_onednn", None) or config.disable_mkldnn)()
    predictor = inference.create_predictor(config)
    names = predictor.get_input_names()
    if len(feeds) != len(names):
        raise ValueError(f"The model takes the inputs {names}, but {len(feeds)} were given.")
    for name, feed in zip(names, feeds):
        predictor.get_input_handle(name).copy_from_cpu(feed.copy(order="C"))
    predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Paddle prints.
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.daemon = True
        idle.start()
        request = pickle.load(sys.stdin.buffer)
        idle.cancel()
        try:
            answer: Any = run(*request)
        except Exception as error:
            answer = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
