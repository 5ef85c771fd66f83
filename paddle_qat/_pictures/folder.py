"""The examples of a folder, under the config that the model or its user gives."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from .._checks import suggestion
from .._loading.files import read_config_file
from .._loading.model import Interface
from . import files, presets
from .config import Config, Meaning, parse, read_config, read_meaning
from .examples import ArrayExample, Batches, Input, PictureExample, PictureInput
from .options import Options


def batches_in(
    interface: Interface, path: Path, config: Any, size: Any, mean: Any, std: Any
) -> Batches:
    inputs, found = tuple(Input(*each) for each in interface.inputs), files.files_in(path)
    arrays = [file for file in found if files.is_array(file)]
    pictures = [file for file in found if not files.is_array(file) and files.is_picture(file)]
    if not (arrays or pictures):
        raise ValueError(
            f"{path} holds no picture and no .npy or .npz file. Pictures can be JPEG, PNG, BMP, "
            "TIFF or WebP."
        )
    # The fewer ones are by the way, such as labels.npy, or a plot beside the arrays.
    if len(arrays) >= len(pictures):
        used, why = arrays, "no .npy or .npz file"
        batches = Batches([ArrayExample(file, inputs) for file in arrays], _meaning(interface))
    else:
        used, why, target = pictures, "no picture", PictureInput(inputs)
        chosen = _choose_config(interface, target, config, size, mean, std)
        examples = [PictureExample(file, chosen, target) for file in pictures]
        batches = Batches(examples, chosen.meaning)
    files.warn_of_skipped(sorted({*found} - {*used}), why)
    if next(iter(batches), None) is None:  # A misfit shows now, and not after some work.
        raise ValueError(f"No file in {path} can be read. Give a folder of pictures.")
    return batches


def _meaning(interface: Interface) -> Meaning:
    """Arrays are the way around a config that cannot be followed, so its steps are not read."""
    for name, content in interface.configs.items():
        if (meaning := read_meaning(Options(name, parse(name, content)))).task:
            return meaning
    return Meaning()


def _choose_config(
    interface: Interface, target: PictureInput, config: Any, size: Any, mean: Any, std: Any
) -> Config:
    contents: dict[str, Any]
    if any(value is not None for value in (size, mean, std)):
        if config is not None:
            raise ValueError("Give either a config, or size, mean and std.")
        contents = {"The config made of size, mean and std": _plain(target, size, mean, std)}
    elif config is None:
        contents = {name: parse(name, content) for name, content in interface.configs.items()}
    elif config in presets.PRESETS:
        contents = {f"The config {config}": presets.PRESETS[config]}
    elif os.path.isfile(path := Path(config).expanduser()):
        contents = {str(path): parse(str(path), read_config_file(path))}
    else:
        raise FileNotFoundError(
            f"The config {config} is neither a file nor one of {', '.join(presets.PRESETS)}."
            + suggestion(str(config), presets.PRESETS)
        )
    for name, content in contents.items():
        if (found := read_config(name, content, target.fixed_size)) is not None:
            return found
    lack = f"{' and '.join(contents)} lists no steps" if contents else "The model has no config"
    raise ValueError(
        f"{lack} to say how pictures are prepared. Give one with --config (a file, or one of "
        f"{', '.join(presets.PRESETS)}), or give --size, --mean and --std. In Python, "
        "load_pictures has arguments of the same names."
    )


def _plain(target: PictureInput, size: Any, mean: Any, std: Any) -> dict[str, Any]:
    values = {"size": size, "mean": mean, "std": std}
    given = Options("the arguments", {key: np.asarray(x).tolist() for key, x in values.items()})
    mean, std = given.numbers("mean"), given.numbers("std")
    if max(mean) > 1 or min(std) > 8:
        raise ValueError(
            f"mean and std are for pixels from 0 to 1, but are {mean} and {std}. Divide by 255."
        )
    if size is None:
        return presets.plain(target.fixed_size if all(target.fixed_size) else None, mean, std)
    return presets.plain(given.sizes("size", 2), mean, std)
