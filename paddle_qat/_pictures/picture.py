"""A picture on its way from a file to a model's input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy import ndarray


@dataclass(frozen=True)
class Picture:
    pixels: ndarray
    """Height, width and channels."""
    is_rgb: bool = False
    scale_factor: tuple[float, float] = (1.0, 1.0)
    """Of height and width, as a detector is told."""
    im_shape: tuple[int, ...] | None = None
    """The size before any padding, if a detector's step has changed it."""
    to_levels: tuple[Any, Any] = (1.0, 0.0)
    """The factor and the shift that undo the normalization."""

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    def with_pixels(self, pixels: ndarray, **changes: Any) -> Picture:
        """OpenCV drops the axis of a single channel."""
        return replace(self, pixels=np.atleast_3d(pixels), **changes)

    def in_order(self, is_rgb: bool) -> Picture:
        if is_rgb == self.is_rgb:
            return self
        return self.with_pixels(np.ascontiguousarray(self.pixels[..., ::-1]), is_rgb=is_rgb)

    def resized(self, height: float, width: float, method: int = cv2.INTER_LINEAR) -> Picture:
        size = max(int(width), 1), max(int(height), 1)
        return self.with_pixels(cv2.resize(self.pixels, size, interpolation=method))

    def scaled(self, factor: float, method: int = cv2.INTER_LINEAR) -> Picture:
        return self.resized(round(self.height * factor), round(self.width * factor), method)

    def cropped(self, height: int, width: int) -> Picture:
        """Around its centre."""
        if height > self.height or width > self.width:
            raise ValueError(f"it cuts {height}x{width} out of {self.height}x{self.width} pixels")
        top, left = (self.height - height) // 2, (self.width - width) // 2
        return self.with_pixels(self.pixels[top : top + height, left : left + width])

    def padded(self, height: int, width: int, value: Any, top: int = 0, left: int = 0) -> Picture:
        if height < self.height or width < self.width:
            raise ValueError(f"it pads {self.height}x{self.width} pixels to {height}x{width}")
        canvas = np.empty((height, width, self.pixels.shape[2]), np.float32)
        canvas[:] = value
        canvas[top : top + self.height, left : left + self.width] = self.pixels
        return self.with_pixels(canvas)

    def normalized(self, scale: float, mean: Any, std: Any) -> Picture:
        mean, std = np.array(mean, np.float32), np.array(std, np.float32)
        channels = self.pixels.shape[2]
        if {mean.size, std.size} - {1, channels}:
            raise ValueError(
                f"it has {mean.size} means and {std.size} deviations for {channels} channel(s)"
            )
        pixels = (self.pixels.astype(np.float32) * np.float32(scale) - mean) / std
        return self.with_pixels(pixels, to_levels=(std / scale, mean / scale))

    def to_look_at(self) -> ndarray:
        """Bytes in OpenCV's order, blue first."""
        factor, shift = self.to_levels
        levels = (self.pixels * factor + shift).round().clip(0, 255).astype(np.uint8)
        levels = np.broadcast_to(levels[..., :3], (self.height, self.width, 3))
        return np.ascontiguousarray(levels[..., ::-1] if self.is_rgb else levels)
