"""The judges of boxes and masks."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import cv2
import numpy as np
from numpy import ndarray

from .._checks import first_few
from .._pictures.config import Meaning
from .judge import Judge

_LEAST_OVERLAP = 0.5
_MOST_BOXES, _THINNEST_TEXT = 1000, 3
_SHARED, _ALONE = (80, 175, 0), (0, 0, 255)
"""Colours, with blue first."""
_PALETTE = np.random.default_rng(1).integers(40, 256, (256, 3))


class Found(NamedTuple):
    """Boxes, the surest first."""

    classes: ndarray
    corners: ndarray
    """Four for each box, in order around it."""


def _corners(boxes: ndarray) -> ndarray:
    """From two corners, or from the four of a rotated box."""
    points = boxes if boxes.shape[1] == 8 else boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    return np.ascontiguousarray(points.reshape(-1, 4, 2), np.float32)


def _overlaps(box: ndarray, others: ndarray) -> ndarray:
    """Intersection over union."""
    overlaps = np.zeros(len(others))
    # OpenCV's tolerances suit pixels, but an old SSD gives shares of the picture.
    unit = np.ptp(box, axis=0).max() / 100 or 1
    box, others = box / unit, others / unit
    is_near = ((others.min(1) <= box.max(0)) & (others.max(1) >= box.min(0))).all(1)
    for index in np.flatnonzero(is_near):
        areas = cv2.contourArea(box), cv2.contourArea(others[index])
        if np.allclose(box, others[index], atol=1e-3):
            overlaps[index] = 1
        elif all(areas):
            shared = min(max(cv2.intersectConvexConvex(box, others[index])[0], 0), *areas)
            overlaps[index] = shared / (sum(areas) - shared)
    return overlaps


def _matched(found: Found, others: Found) -> ndarray:
    """For each box, whether one of the others stands for it. Each does so once."""
    is_free, is_matched = np.ones(len(others.classes), bool), np.zeros(len(found.classes), bool)
    for index, (kind, box) in enumerate(zip(*found)):
        overlaps = _overlaps(box, others.corners) * (is_free & (others.classes == kind))
        if overlaps.max(initial=0) >= _LEAST_OVERLAP:
            is_free[overlaps.argmax()], is_matched[index] = False, True
    return is_matched


class Boxes(Judge):
    """Of rows that hold a class, a score and the corners."""

    task, measure, nothing = "boxes", "the same boxes (F1)", "no box"

    def read(self, outputs: list[ndarray]) -> Found:
        rows = outputs[self.index]
        # For no box, Paddle 2 gave one number.
        rows = rows.reshape(-1, rows.shape[-1]) if rows.size > 1 else np.zeros((0, 6))
        rows = rows[(rows[:, 0] >= 0) & (rows[:, 1] > self.meaning.threshold)]
        rows = rows[np.argsort(-rows[:, 1])]
        return Found(
            rows[:, 0].astype(int), _corners(rows[:, 2 : 10 if rows.shape[1] == 10 else 6])
        )

    def compare(self, wanted: Found, given: Found) -> dict[str, float]:
        kept, counts = int(_matched(wanted, given).sum()), (len(wanted.classes), len(given.classes))
        return {"kept": kept, "total": sum(counts) / 2, "float": counts[0], "ours": counts[1]}

    def details(self, sums: dict[str, float]) -> dict[str, float]:
        found, added = sums["kept"], sums["ours"] - sums["kept"]
        return {"boxes_found": found / sums["float"], "boxes_added": added / sums["float"]}

    def caption(self, answer: Found) -> str:
        counts = Counter(answer.classes.tolist()).most_common()
        return first_few(f"{self.label(kind)} ({count})" for kind, count in counts) or "no box"

    def draw(self, canvas: ndarray, answer: Found, other: Found, factor: float) -> ndarray:
        are_shares = np.abs(answer.corners).max(initial=0) < 2
        factors = np.array(canvas.shape[1::-1]) if are_shares else factor
        for box, is_shared in zip(answer.corners, _matched(answer, other)):
            points = (box * factors).clip(-1e5, 1e5).round().astype(np.int32)
            cv2.polylines(canvas, [points], True, *((_SHARED, 1) if is_shared else (_ALONE, 2)))
        return canvas


class UnsuppressedBoxes(Boxes):
    """Of a detector that was exported without NMS: all boxes, and each class's scores for them."""

    def read(self, outputs: list[ndarray]) -> Found:
        boxes, scores = outputs[self.index][0], outputs[1 - self.index][0]
        classes, places = np.nonzero(scores > self.meaning.threshold)
        order = np.argsort(-scores[classes, places])[:_MOST_BOXES]
        classes, corners = classes[order], _corners(boxes[places[order]])
        is_kept = np.zeros(len(order), bool)
        for index, box in enumerate(corners):
            rivals = corners[is_kept & (classes == classes[index])]
            is_kept[index] = _overlaps(box, rivals).max(initial=0) < _LEAST_OVERLAP
        return Found(classes[is_kept], corners[is_kept])


class TextBoxes(Boxes):
    """Of a map that scores the shrunk core of each line, as DB's does."""

    task, measure, nothing = "text-boxes", "the same boxes of text (F1)", "no text"

    def read(self, outputs: list[ndarray]) -> Found:
        scores, boxes = outputs[self.index][0, 0], []
        is_text = (scores > self.meaning.text_threshold).astype(np.uint8)
        for outline in cv2.findContours(is_text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            centre, (width, height), angle = core = cv2.minAreaRect(outline)
            if min(width, height) < _THINNEST_TEXT:
                continue
            if _mean_inside(scores, cv2.boxPoints(core)) >= self.meaning.threshold:
                growth = self.meaning.unclip_ratio * width * height / (width + height)
                boxes.append(cv2.boxPoints((centre, (width + growth, height + growth), angle)))
        corners = np.array(boxes[:_MOST_BOXES], np.float32).reshape(-1, 4, 2)
        return Found(np.zeros(len(corners), int), corners)

    def label(self, index: int) -> str:
        return "text"


def _mean_inside(scores: ndarray, corners: ndarray) -> float:
    left, top = np.floor(corners.min(0)).clip(0).astype(int)
    right, bottom = np.ceil(corners.max(0)).astype(int) + 1
    window = scores[top:bottom, left:right]
    inside = np.zeros(window.shape, np.uint8)
    cv2.fillPoly(inside, [(corners - (left, top)).astype(np.int32)], (1,))
    return float(window[inside > 0].mean()) if inside.any() else 0.0


class Masks(Judge):
    """Class 0 is the background, which would hide the loss of a small object."""

    task, measure, nothing = "masks", "the overlap of masks (IoU)", "only background"
    is_count = False

    def __init__(self, meaning: Meaning, index: int, threshold: float) -> None:
        super().__init__(meaning, index)
        self._threshold = threshold
        """For an output with one channel."""

    def read(self, outputs: list[ndarray]) -> ndarray:
        y = outputs[self.index]
        if y.dtype.kind == "f":
            y = y.argmax(1) if y.ndim == 4 and y.shape[1] > 1 else y > self._threshold
        return y.reshape(-1, *y.shape[-2:]).astype(np.min_scalar_type(max(int(y.max()), 0)))

    def compare(self, wanted: ndarray, given: ndarray) -> dict[str, float]:
        kept, *marked = (int(np.count_nonzero(x)) for x in (wanted[wanted == given], wanted, given))
        return {"kept": kept, "total": sum(marked) - kept}

    def caption(self, answer: ndarray) -> str:
        return f"{np.count_nonzero(answer) / answer.size:.1%} of the picture is marked"

    def draw(self, canvas: ndarray, answer: ndarray, other: ndarray, factor: float) -> ndarray:
        size = canvas.shape[1::-1]
        mask = cv2.resize(answer[0].astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
        canvas[mask > 0] = canvas[mask > 0] * 0.4 + _PALETTE[mask[mask > 0]] * 0.6
        return canvas
