"""Writing files so that a failure leaves the earlier ones whole."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same file system as ``folder``, which need not exist yet."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"Cannot write into {folder}: {nearest} is a file.")
    # Not mkdtemp: on Windows a file keeps the owner-only rights of such a folder when it is moved.
    staging = nearest / f".paddle_qat-{secrets.token_hex(8)}"
    with _unwinding_on_sigterm():
        try:
            staging.mkdir()
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


class _Terminated(BaseException):
    pass


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once. Here it does so after ``finally`` blocks have run."""

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        received.append(True)
        raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None):
        yield
        return
    received: list[bool] = []
    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def publish(staged: list[Path], folder: Path, stale: Iterable[str] = ()) -> list[Path]:
    """Move all of ``staged`` into ``folder`` and remove the ``stale`` names, or change nothing."""
    targets = [folder / path.name for path in staged]
    obsolete = [folder / name for name in stale if folder / name not in targets]
    for target in targets:
        if target.is_dir():
            raise IsADirectoryError(f"Cannot write {target}: it is a folder. Name a file.")
    folder.mkdir(parents=True, exist_ok=True)
    moves = dict(zip(targets, staged))
    backups: dict[Path, Path | None] = {}
    try:
        for index, target in enumerate([*targets, *obsolete]):
            backups[target] = _back_up(target, staged[0].with_name(f".earlier-{index}"))
            if target in moves:
                os.replace(moves[target], target)
            else:
                target.unlink(missing_ok=True)
    except BaseException as error:
        for target, backup in backups.items():
            if moves.get(target, target).exists():  # Untouched, and perhaps locked.
                continue
            if backup is None:
                target.unlink(missing_ok=True)
            else:
                shutil.move(backup, target)
        if isinstance(error, PermissionError):
            problem = "Close any program that has the file open, and check that you may write there"
            raise PermissionError(
                error.errno, f"Nothing was written. {problem}", str(target)
            ) from error
        raise
    return targets


def _back_up(path: Path, backup: Path) -> Path | None:
    """A second name for ``path``, which stays in place for anyone who is reading it."""
    if not path.is_file():
        return None
    try:
        os.link(path, backup)
    except OSError:
        shutil.copy2(path, backup)
    return backup


@contextmanager
def ascii_folder() -> Iterator[Path]:
    """A temporary folder for Paddle, which on Windows opens only paths in ASCII."""
    # The usual one lies under the user's name.
    roots = (tempfile.gettempdir(), os.environ.get("PUBLIC"), os.environ.get("PROGRAMDATA"))
    root = next((root for root in roots if root and root.isascii()), None)
    with tempfile.TemporaryDirectory(prefix="paddle_qat-", dir=root) as name:
        yield Path(name)
