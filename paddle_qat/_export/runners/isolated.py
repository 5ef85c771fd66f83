"""Runtimes in a process of their own: on some models they kill the one that they run in."""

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

_SERVER = Path(__file__).with_name("server.py")
_START = (
    "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], None, '__main__')"
)

_lock = threading.Lock()
_servers: dict[tuple[int, str], subprocess.Popen[bytes]] = {}
"""By runtime, since Paddle bundles an OpenVINO that can clash with the installed one, and by the
id of the process that started it, since a forked child must not share its pipes."""


class RunnerError(RuntimeError):
    """The runtime raised, or crashed."""


def run_apart(job: str, *arguments: Any) -> Any:
    """The result of the server's function of that name. Paths must be absolute."""
    key = os.getpid(), job.partition("_")[0]
    with _lock:
        # A server that was started earlier may just have ended for being idle.
        answer = _ask(key, (job, arguments)) if key in _servers else None
        answer = _ask(key, (job, arguments)) if answer is None else answer
    if answer is None or isinstance(answer, str):
        raise RunnerError(answer or "it crashes")
    return answer


def _ask(key: tuple[int, str], request: Any) -> Any:
    if key not in _servers:
        _servers[key] = subprocess.Popen(
            [sys.executable, "-c", _START, str(_SERVER), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"FLAGS_enable_pir_api": "1"},
        )
    server, answer = _servers[key], None
    assert server.stdin is not None and server.stdout is not None
    try:
        pickle.dump(request, server.stdin)
        server.stdin.flush()
        answer = pickle.load(server.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        pass
    finally:
        if answer is None:
            _stop_one(key)
    return answer


def _stop_one(key: tuple[int, str]) -> None:
    server = _servers.pop(key)
    server.kill()
    with contextlib.suppress(OSError), server:
        pass


@atexit.register
def _stop() -> None:
    for key in [key for key in _servers if key[0] == os.getpid()]:
        _stop_one(key)
