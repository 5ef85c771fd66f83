"""Finding and reading the files of an inference model. Nothing in them is run or unpickled."""

from __future__ import annotations

import json
import math
import re
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import paddle
from numpy import ndarray
from paddle.base import core
from paddle.base.proto import framework_pb2

from .._checks import first_few, gist
from .._files import ascii_folder
from . import legacy

_PROGRAM_SUFFIXES = (".json", ".pdmodel")
_PARAMETER_SUFFIX = ".pdiparams"
# Paddle 1's programs, each with the names of its one file of parameters.
_FIRST_NAMES = {"__model__": ("__params__", "params"), "model": ("params",)}
# Each suite's config, and the name that the suite gives to the model beside it.
_CONFIG_OWNERS = {
    "inference.yml": "inference",
    "infer_cfg.yml": "model",
    "deploy.yaml": "model",
    "inference_cls.yaml": "inference",
}
_LARGEST_CONFIG = 16 << 20
_LARGEST_HEADER = 1 << 10
_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "BOOL": "bool",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    **{name.upper(): name for name in ("int8", "int16", "int32", "int64", "uint8")},
}


def find_program(path: Path) -> Path:
    """The program that a folder, a prefix or one of a model's files stands for."""
    if path.is_file() and (path.suffix in _PROGRAM_SUFFIXES or path.name in _FIRST_NAMES):
        return path
    prefix = path.with_suffix("") if path.suffix == _PARAMETER_SUFFIX else path
    if path.is_dir():
        prefix = _prefix_in(path)
    for suffix in _PROGRAM_SUFFIXES:
        if (program := prefix.with_name(prefix.name + suffix)).is_file():
            return program
    for program in (path / name for name in _FIRST_NAMES):
        if program.is_file():
            return program
    what = "is no Paddle inference model" if path.exists() else "does not exist"
    raise FileNotFoundError(
        f"{path} {what}: there is neither {prefix.name}.json nor {prefix.name}.pdmodel. Give the "
        "folder that holds such a file and its .pdiparams, unpacked."
    )


def _models_in(folder: Path) -> list[str]:
    # Other JSON files, such as a config.json, have no parameters beside them.
    files = (f for suffix in (_PARAMETER_SUFFIX, ".pdmodel") for f in folder.glob(f"[!.]*{suffix}"))
    return sorted({file.stem for file in files})


def _prefix_in(folder: Path) -> Path:
    names = _models_in(folder) or ["inference"]
    if len(names) > 1:
        raise ValueError(
            f"{folder} holds several models: {first_few(names)}. Name one, such as "
            f"{folder / names[0]}."
        )
    return folder / names[0]


def name_of(program: Path) -> str:
    """What a file that is made from it is called."""
    return "model" if program.name in _FIRST_NAMES else program.stem


def read_program(path: Path) -> tuple[paddle.static.Program, list[str]]:
    """With the names of any saved tensors that are not among its parameters."""
    try:
        if path.suffix == ".json":
            return _read_json(path), []
        return legacy.translate(path.read_bytes())
    except legacy.MissingOpsError as ops:
        raise ValueError(
            f"{path} has ops that Paddle {paddle.__version__} lacks: {ops}. Save the model again "
            "from its Python code, with this Paddle."
        ) from None
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read as a Paddle program ({gist(error)}). If it is truncated, "
            "download or save it again. If a newer Paddle saved it, upgrade Paddle."
        ) from None


def _read_json(path: Path) -> paddle.static.Program:
    # Paddle's reader takes the outline on trust, and crashes on other JSON.
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not {"base_code", "program"} <= content.keys():
        raise ValueError("it is some other JSON file")
    program = paddle.pir.Program()
    with ascii_folder() as folder:
        core.deserialize_pir_program(str(shutil.copyfile(path, folder / "model.json")), program)
    return program


def parameter_file(program: Path) -> Path | None:
    """``None`` where each parameter has a file of its own."""
    if program.name not in _FIRST_NAMES:
        return program.with_suffix(_PARAMETER_SUFFIX)
    return next(filter(Path.is_file, map(program.with_name, _FIRST_NAMES[program.name])), None)


def read_parameters(
    program: Path, shapes: dict[str, list[int]], unread: Iterable[str] = ()
) -> tuple[dict[str, ndarray], list[Path]]:
    """With the files that held them. ``unread`` are saved too, but no op needs them."""
    if not shapes:
        return {}, []
    if (path := parameter_file(program)) is not None:
        return _read_file(path, program, {name: [-1] for name in unread} | shapes), [path]
    arrays: dict[str, ndarray] = {}
    paths = [program.parent / name for name in shapes]
    for path, (name, shape) in zip(paths, shapes.items()):
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{program} names a parameter outside its folder: {name!r}.")
        arrays |= _read_file(path, program, {name: shape})
    return arrays, paths


def _read_file(path: Path, program: Path, shapes: dict[str, list[int]]) -> dict[str, ndarray]:
    """The file has no names. It holds its tensors in the order of theirs."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. It holds parameters of {program.name}.")
    misfit = f"{path} does not fit {program.name}"
    fix = "Use the files that were saved together."
    arrays, size = {}, path.stat().st_size
    with path.open("rb") as file:
        if file.peek().startswith(_LFS_POINTER):
            raise ValueError(f"{path} only points to its content. Run: git lfs pull")
        for name in sorted(shapes):
            try:
                array = arrays[name] = _read_tensor(file, size)
            except KeyError as error:
                raise ValueError(
                    f"{name!r} in {path} is of the type {error}, which cannot be loaded. Save the "
                    "model in float32."
                ) from None
            except Exception:
                raise ValueError(
                    f"{path} is truncated, or belongs to another model: it breaks off at "
                    f"parameter {len(arrays) + 1} of {len(shapes)}, {name!r}. {fix}"
                ) from None
            if not _fits(array, shapes[name]):
                raise ValueError(
                    f"{misfit}: {name!r} has shape {list(array.shape)}, not {shapes[name]}. {fix}"
                )
        if file.tell() < size:
            raise ValueError(f"{misfit}: it holds more than its {len(shapes)} parameters. {fix}")
    return arrays


def _fits(array: ndarray, shape: list[int]) -> bool:
    is_scalar = array.size == math.prod(shape) == 1  # Paddle 2.4 had no tensors without an axis.
    return is_scalar or list(array.shape) == shape or any(size <= 0 for size in shape)


def _read_tensor(file: IO[bytes], size: int) -> ndarray:
    version, levels, tensor_version, length = struct.unpack("<IQIi", file.read(20))
    if version or levels or tensor_version or not 0 < length < _LARGEST_HEADER:
        raise ValueError("no tensor begins here")
    header: Any = framework_pb2.VarType.TensorDesc.FromString(file.read(length))
    dtype = np.dtype(_DTYPES[framework_pb2.VarType.Type.Name(header.data_type)])
    count = math.prod(header.dims)
    if not 0 <= count * dtype.itemsize <= size - file.tell():
        raise ValueError("the file ends inside it")
    return np.fromfile(file, dtype, count).reshape(header.dims)


def read_configs(program: Path) -> dict[str, bytes]:
    """What tells the suites' deploy code how to feed the model, and not a neighbour of it."""
    neighbours, configs = set(_models_in(program.parent)) - {program.stem}, {}
    for name, owner in _CONFIG_OWNERS.items():
        if not (path := program.with_name(name)).is_file():
            continue
        content = read_config_file(path)
        named = re.search(rb"params: *['\"]?(.+)\.pdiparams", content)  # PaddleSeg's says.
        if (named[1].decode(errors="replace") if named else owner) not in neighbours:
            configs[name] = content
    return configs


def read_config_file(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(
            f"{path} is over {_LARGEST_CONFIG >> 20} MB, too large for a config. Move it away."
        )
    return path.read_bytes()
