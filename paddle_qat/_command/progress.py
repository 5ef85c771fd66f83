"""One line that shows the stage, and that keeps moving while a stage says nothing."""

from __future__ import annotations

import sys
import threading
from typing import Any

from tqdm import tqdm

_TICK, _TICK_IN_A_LOG = 1.0, 20.0
_COUNTED = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
_UNCOUNTED = "{desc} [{elapsed}]"


class Progress:
    def __init__(self, prefix: str = "", is_silent: bool = False) -> None:
        self._prefix, self._is_silent = prefix, is_silent
        self._tick = _TICK if sys.stderr.isatty() else _TICK_IN_A_LOG
        self._bar: Any = None
        self._has_ended = threading.Event()
        self._ticker = threading.Thread(target=self._keep_moving, daemon=True)

    def __enter__(self) -> Progress:
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._ticker.join()
        self._close()

    def stage(self, title: str, total: int | None = None) -> None:
        self._close()
        self._bar = tqdm(
            desc=self._prefix + title,
            total=total,
            bar_format=_COUNTED if total else _UNCOUNTED,
            mininterval=self._tick / 4,
            disable=self._is_silent,
        )

    def advance(self) -> None:
        self._bar.update()

    def say(self, text: str) -> None:
        self._close()
        if not self._is_silent:
            tqdm.write(f"{self._prefix}{text}", sys.stderr)

    def _close(self) -> None:
        with tqdm.get_lock():
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def _keep_moving(self) -> None:
        while not self._has_ended.wait(self._tick):
            with tqdm.get_lock():
                if self._bar is not None:
                    self._bar.refresh()
