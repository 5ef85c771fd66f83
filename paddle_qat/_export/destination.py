"""What an export may replace in its folder.

It destroys nothing that it did not write, and leaves no files that disagree. To know its own files
again it puts a stamp in each program, with a digest of each config that it wrote beside it.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from .._checks import first_few
from .formats import PADDLE_SUFFIXES

_STAMP = "Written by paddle_qat; configs:"
_STAMP_PATTERN = re.compile(_STAMP.encode() + rb"((?: [\w.]+=[0-9a-f]{16})*)")
_ONNX_PRODUCER = b"\x12\x0apaddle_qat"
"""Field 2 of an ONNX file, which comes right after its version."""
_PROGRAM_SUFFIXES = (".json", ".onnx", ".pdmodel")
_SUITES_STEMS = ("inference", "model")

Digests = dict[str, str]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _is_program(path: Path) -> bool:
    """A ``.json`` may also be labels that share the model's name."""
    if path.suffix.lower() not in _PROGRAM_SUFFIXES or not _has_content(path):
        return False
    return path.suffix != ".json" or b'"base_code"' in _head(path)


def _stamp_of(program: Path) -> Digests | None:
    """``None`` for a program that something else wrote."""
    if program.suffix.lower() == ".onnx" and _ONNX_PRODUCER not in _head(program):
        return None
    with program.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        listed = found[1].decode() if (found := _STAMP_PATTERN.search(data)) else None
    if listed is None:
        return {} if program.suffix.lower() == ".onnx" else None
    return dict(entry.split("=") for entry in listed.split())


def _parts(name: str) -> list[str]:
    """The files that a model of that name may have."""
    suffixes = ("", ".data") if name.lower().endswith(".onnx") else PADDLE_SUFFIXES
    return [name + suffix for suffix in suffixes]


class Destination:
    """Raises ``FileExistsError`` if the folder is in the way.

    Args:
        programs: The file name of each program to write, by the name or prefix of its model.
        sources: The files that the model was loaded from.
        left_out: The names of forms that were asked for, and cannot be written.
    """

    def __init__(
        self,
        folder: Path,
        programs: dict[str, str],
        configs: dict[str, bytes],
        sources: Iterable[str] = (),
        left_out: Iterable[str] = (),
    ) -> None:
        self._folder, self._stems = folder, {Path(file).stem for file in programs.values()}
        self._sources = [path for path in sources if os.path.exists(path)]
        self._replaced: dict[Path, Digests] = {}
        self.stale: list[str] = []
        """The files of the earlier export. Those that are not written again are to be removed."""
        self.configs: dict[str, bytes] = {}
        """The configs to write."""
        self.kept: list[str] = []
        """The model's configs that are there already."""
        self._digests: Digests = {}
        self._strangers: list[Path] = []
        for name, program in programs.items():
            self._claim_model(name, program)
        for name in left_out:
            if _is_program(folder / name) and _stamp_of(folder / name) is not None:
                self._claim_model(name, name)
        earlier = (name for digests in self._replaced.values() for name in digests)
        for name in dict.fromkeys([*configs, *earlier]):
            self._claim_config(name, configs.get(name))

    @property
    def stamp(self) -> str:
        return _STAMP + "".join(f" {name}={digest}" for name, digest in self._digests.items())

    def warn(self) -> None:
        for path in self._strangers:
            warnings.warn(
                f"{path} is another config than this model's, and stays as it is. To get this "
                "model's, export it into a folder of its own.",
                stacklevel=4,
            )

    def _is_source(self, path: Path) -> bool:
        return any(path.samefile(source) for source in self._sources)

    def _refusal(self, problem: str, paths: list[Path]) -> FileExistsError:
        return FileExistsError(
            f"{problem} Nothing was written. Export into another folder, or first move or delete "
            f"{first_few(path.name for path in paths)}."
        )

    def _claim_model(self, name: str, program: str) -> None:
        present = [path for part in _parts(name) if _has_content(path := self._folder / part)]
        if sources := [path for path in present if self._is_source(path)]:
            raise FileExistsError(
                f"{sources[0]} is the float model that this one was loaded from, so it is not "
                "replaced. Nothing was written. Export into another folder."
            )
        for path in [path for path in present if path.suffix == ".json" and not _is_program(path)]:
            if path.name == program:
                raise self._refusal(
                    f"{path} is not a Paddle model, so it is not overwritten.", [path]
                )
            present.remove(path)
        stamps = {path: _stamp_of(path) for path in present if _is_program(path)}
        own = {path: digests for path, digests in stamps.items() if digests is not None}
        if others := [path for path in stamps if path not in own] or ([] if own else present):
            problem = f"{others[0]} has no stamp of paddle_qat, so it is not replaced."
            raise self._refusal(problem, present)
        self._replaced |= own
        self.stale += [path.name for path in present]

    def _claim_config(self, name: str, content: bytes | None) -> None:
        """``content`` is ``None`` for a config that only the earlier model had."""
        path, digest = self._folder / name, None if content is None else _digest(content)
        if not path.is_file():
            self._write(name, content)
            return
        found = _digest(path.read_bytes())
        written = {digests[name] for digests in self._replaced.values() if name in digests}
        if digest is not None and (found == digest or digest in written or self._is_source(path)):
            self.kept.append(name)  # With any edits, which were made to this very config.
            self._digests |= {name: digest} if written else {}
            return
        readers = self._readers_of(name)
        if found in written and not readers:
            self.stale.append(name)
            self._write(name, content)
        elif not written and self._stems.isdisjoint([*_SUITES_STEMS, *(x.stem for x in readers)]):
            self._strangers.append(path)  # No suite reads it for a model of this name.
        elif not readers:
            what = "was edited since an earlier export" if written else "is not this model's config"
            raise self._refusal(f"{path} {what}, and would not fit the new file.", [path])
        elif content is not None or not self._stems.isdisjoint(x.stem for x in readers):
            problem = f"{path} belongs to {readers[0].name}, and is not this model's config."
            raise self._refusal(problem, [path, *readers])

    def _write(self, name: str, content: bytes | None) -> None:
        if content is not None:
            self.configs[name], self._digests[name] = content, _digest(content)

    def _readers_of(self, config: str) -> list[Path]:
        """The programs that stay, and that were written with the config or go by a suite's name."""
        staying = (x for x in self._folder.iterdir() if x not in self._replaced and _is_program(x))
        return sorted(
            program
            for program in staying
            if program.stem in (*_SUITES_STEMS, *self._stems)
            or config in (_stamp_of(program) or ())
        )
