"""RapidOCR's pipeline on pictures: what its networks are fed, and how far other files agree."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ppocr_files
from shapely.geometry import Polygon
from tqdm import tqdm

from paddle_qat._pictures.files import read_picture

SURE = 0.95
"""Lines to which float gives a lower score are often misread, so they are not compared."""
SHIFTED = "Float, picture moved by a pixel"
LINE_SHAPES = {"cls": [3, 48, 192], "rec": [3, 48, 320]}
_STAGES = {"det": "infer", "cls": "infer", "rec": "session"}


class Pipeline:
    def __init__(self, files: dict[str, Path], line_shapes: dict = LINE_SHAPES) -> None:
        sys.path.append(str(ppocr_files.rapidocr().parent))
        from rapidocr_onnxruntime import RapidOCR

        paths = {f"{kind}_model_path": str(file) for kind, file in files.items()}
        self.engine = RapidOCR(intra_op_num_threads=1, inter_op_num_threads=1, **paths)
        self.engine.text_cls.cls_image_shape = line_shapes["cls"]
        self.engine.text_rec.rec_image_shape = line_shapes["rec"]

    def network(self, kind: str) -> Callable[[np.ndarray], Any]:
        return getattr(getattr(self.engine, f"text_{kind}"), _STAGES[kind])

    def replace(self, kind: str, run: Callable[[np.ndarray], Any]) -> None:
        setattr(getattr(self.engine, f"text_{kind}"), _STAGES[kind], run)

    def __call__(self, pixels: np.ndarray) -> list[tuple[Polygon, str, float]]:
        """Texts have no spaces, as PaddleOCR scores them."""
        found = self.engine(pixels)[0] or []
        return [
            (Polygon(box).buffer(0), text.replace(" ", ""), score) for box, text, score in found
        ]

    def lines_of(self, pixels: np.ndarray) -> list[np.ndarray]:
        """What the detector cuts out."""
        pixels = self.engine.preprocess(pixels)[0]
        boxes = self.engine.auto_text_det(pixels)[0]
        return [] if boxes is None else self.engine.get_crop_img_list(pixels, boxes)

    def read(self, lines: np.ndarray) -> list[tuple[str, float]]:
        """The recogniser alone."""
        found = self.engine.text_rec.postprocess_op(self.network("rec")(lines)[0])
        return [(text.replace(" ", ""), score) for text, score, *_ in found]


def _saving(folder: Path, run: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    numbers = itertools.count()
    folder.mkdir(parents=True)

    def save_and_run(batch: np.ndarray) -> Any:
        np.save(folder / f"{next(numbers):05}.npy", batch)
        return run(batch)

    return save_and_run


def save_inputs(pipeline: Pipeline, pictures: list[Path], folder: Path) -> None:
    """The batches that each network gets, at their real sizes, go to a subfolder of its name."""
    networks = {kind: pipeline.network(kind) for kind in _STAGES}
    for kind, run in networks.items():
        pipeline.replace(kind, _saving(folder / kind, run))
    for picture in tqdm(pictures, "read in float", unit="picture", leave=False):
        pipeline(read_picture(picture))
    for kind, run in networks.items():
        pipeline.replace(kind, run)
    if not any((folder / "rec").iterdir()):
        raise ValueError(f"The float models find no text in {pictures[0].parent}.")


class Row(NamedTuple):
    same: list[bool]
    """For each line that float is sure of, whether it is found, with float's text."""
    same_on_crops: list[bool]
    seconds: list[float]


def compare(pipelines: dict[str, Pipeline], pictures: list[Path], crops: Iterable) -> str:
    """The first is float. All read each picture in turn, so a busy machine slows them alike."""
    baseline = next(iter(pipelines))

    def shifted(pixels: np.ndarray) -> Any:
        return pipelines[baseline](
            np.pad(pixels, [(1, 0), (1, 0), (0, 0)], "edge")[:-1, :-1].copy()
        )

    readers = {baseline: pipelines[baseline], SHIFTED: shifted} | pipelines
    rows = {name: Row([], [], []) for name in readers}
    for picture in tqdm(pictures, "compare", unit="picture", leave=False):
        pixels, found = read_picture(picture), {}
        for name, reader in readers.items():
            start = time.process_time()
            found[name] = reader(pixels)
            rows[name].seconds.append(time.process_time() - start)
            sure = (line for line in found[baseline] if line[2] > SURE)
            rows[name].same.extend(_is_among(line, found[name]) for line in sure)
    for feeds in tqdm(crops, "compare on crops", leave=False):
        (batch,) = feeds.values()
        texts = {name: pipeline.read(batch) for name, pipeline in pipelines.items()}
        for name, own in texts.items():
            pairs = zip(texts[baseline], own)
            rows[name].same_on_crops.extend(a == b for (a, score), (b, _) in pairs if score > SURE)
    title = f"{len(rows[baseline].same)} sure lines in {len(pictures)} held-out pictures"
    lines = [f"{title:42}Float's text  Recogniser alone  Speed"]
    for name, row in rows.items():
        same, alone = (f"{np.mean(each):.1%}" if each else "" for each in row[:2])
        speed = "" if name == SHIFTED else f"{sum(rows[baseline].seconds) / sum(row.seconds):.2f}"
        lines.append(f"{name:42}{same:>12}{alone:>18}{speed:>7}".rstrip())
    return "\n".join(lines)


def _is_among(line: tuple[Polygon, str, float], lines: list[tuple[Polygon, str, float]]) -> bool:
    box, text, _ = line
    return any(text == own and (box & at).area > (box | at).area / 2 for at, own, _ in lines)
