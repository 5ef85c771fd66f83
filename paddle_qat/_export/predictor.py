"""``paddle.inference`` in a process of its own: on some models it kills the one that it runs in."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from numpy import ndarray

_SERVER = Path(__file__).with_name("predictor_server.py")
_START = (
    "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], None, '__main__')"
)

_lock = threading.Lock()
_servers: dict[int, subprocess.Popen[bytes]] = {}
"""By the id of the process that started it, since a forked child must not share its pipes."""


class PredictorError(RuntimeError):
    """``paddle.inference`` raised, or crashed."""


def predict(files: tuple[Path, Path], feeds: list[ndarray], onednn: bool) -> list[ndarray]:
    request = [os.path.abspath(file) for file in files], feeds, onednn
    with _lock:
        # A server that was started earlier may just have ended for being idle.
        answer = _ask(request) if os.getpid() in _servers else None
        answer = _ask(request) if answer is None else answer
    if not isinstance(answer, list):
        raise PredictorError(answer or "it crashes")
    return answer


def _ask(request: Any) -> Any:
    if os.getpid() not in _servers:
        _servers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-c", _START, str(_SERVER), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"FLAGS_enable_pir_api": "1"},
        )
    server, answer = _servers[os.getpid()], None
    assert server.stdin is not None and server.stdout is not None
    try:
        pickle.dump(request, server.stdin)
        server.stdin.flush()
        answer = pickle.load(server.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        pass
    finally:
        if answer is None:
            _stop()
    return answer


@atexit.register
def _stop() -> None:
    if (server := _servers.pop(os.getpid(), None)) is not None:
        server.kill()
        with contextlib.suppress(OSError), server:
            pass
