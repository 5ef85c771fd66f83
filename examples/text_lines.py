"""Lines of text for a recogniser: drawn here, or listed in a PaddleOCR label file."""

from __future__ import annotations

import io
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import matplotlib
import numpy as np
from image_files import open_rgb
from PIL import Image, ImageDraw, ImageFilter, ImageFont

HEIGHT, WIDTH = 48, 320
LARGEST_LABEL_FILE = 256 << 20


class Line(NamedTuple):
    image: Image.Image | Path
    text: str

    def pixels(self) -> np.ndarray:
        """``[3, 48, 320]`` as PaddleOCR feeds it: BGR from -1 to 1, with zeros on the right."""
        image = open_rgb(self.image) if isinstance(self.image, Path) else self.image
        width = int(np.clip(np.ceil(HEIGHT * image.width / image.height), 1, WIDTH))
        rgb = np.asarray(image.resize((width, HEIGHT), Image.Resampling.BILINEAR), "float32")
        bgr = rgb.transpose(2, 0, 1)[::-1] / 127.5 - 1
        return np.pad(bgr, [(0, 0), (0, 0), (0, WIDTH - width)])


def read_label_file(path: Path, folder: Path | None = None) -> list[Line]:
    """Each row is an image's path from ``folder``, a tab, and its text."""
    try:
        if path.stat().st_size > LARGEST_LABEL_FILE:
            raise ValueError(f"{path} is over {LARGEST_LABEL_FILE >> 20} MB. Give part of it.")
        rows = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    lines = []
    for number, row in enumerate(rows, start=1):
        if not row.strip():
            continue
        name, tab, text = row.lstrip().partition("\t")
        if not tab or "\t" in text.strip() or "\0" in row:
            raise ValueError(
                f"Line {number} of {path} must be an image's path, a tab and its text, in UTF-8. "
                f"It is {row[:80]!r}."
            )
        if name.startswith('"') or (text.startswith('"') and '""' in text):
            raise ValueError(
                f"Line {number} of {path} is quoted as in a CSV file. Save it without quoting."
            )
        if text.startswith('[{"'):
            raise ValueError(f"{path} labels boxes, for a detector. Give a recogniser's labels.")
        image = (folder or path.parent) / name.strip().replace("\\", "/")
        if not image.is_file():
            raise ValueError(
                f"Line {number} of {path} names {image}, which is no file. "
                "Give the folder that the paths start from as --data-dir."
            )
        lines.append(Line(image, text.strip()))
    return lines


def find_fonts(folder: Path | None = None) -> list[Path]:
    """Without a folder, the DejaVu faces that come with Matplotlib."""
    if folder is None:
        own = (Path(matplotlib.get_data_path()) / "fonts" / "ttf").glob("DejaVu*")
        return sorted(path for path in own if "Display" not in path.name)
    fonts = sorted(
        path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".otf", ".ttf")
    )
    if not fonts:
        raise ValueError(f"{folder} holds no .ttf or .otf font.")
    return fonts


def draw_lines(count: int, fonts: list[Path], seed: int = 0) -> list[Line]:
    """Different phrases of Python's manual, in print as poor as a cheap scan's."""
    words = re.findall(r"\b[A-Za-z0-9]{2,11}\b", " ".join(topics.values()))
    phrases = sorted({" ".join(words[at : at + 3])[:17].strip() for at in range(len(words))})
    random = np.random.default_rng(seed)
    chosen = (phrases[index] for index in random.permutation(len(phrases))[:count])
    return [Line(_scan(text, fonts[random.integers(len(fonts))], random), text) for text in chosen]


def _scan(text: str, font_file: Path, random: np.random.Generator) -> Image.Image:
    size = int(random.integers(11, 28))
    try:
        font = ImageFont.truetype(font_file, size)
    except OSError as error:
        raise ValueError(f"{font_file} cannot be read as a font ({error}).") from None
    coverage = Image.new("L", (round(font.getlength(text) + size / 2), round(1.45 * size)))
    centre = coverage.width / 2, coverage.height / 2
    ImageDraw.Draw(coverage).text(centre, text, 255, font, anchor="mm")
    coverage = coverage.rotate(random.normal(0, 1), Image.Resampling.BICUBIC)
    coverage = coverage.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 1)))
    ink, paper = random.uniform(0, 110, 3), random.uniform(150, 255, 3)
    if random.random() < 0.25:
        ink, paper = paper, ink
    page = paper + np.asarray(coverage)[..., None] / 255 * (ink - paper)
    page += random.normal(0, random.uniform(0, 10), page.shape)
    compressed = io.BytesIO()
    quality = int(random.integers(40, 95))
    Image.fromarray(page.clip(0, 255).astype("uint8")).save(compressed, "JPEG", quality=quality)
    return Image.open(compressed).convert("RGB")
