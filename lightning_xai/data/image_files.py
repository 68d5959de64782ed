"""Finding and reading the pictures in a user's folders."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image, ImageOps

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}


class File(NamedTuple):
    """A picture, its class folder's name (empty where there is none), and its name below that."""

    path: str
    folder: str
    name: str


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def find_images(root: Path) -> list[File]:
    """The pictures at any depth below a folder, in a fixed order."""
    if not root.is_dir():
        raise FileNotFoundError(f"No folder {root.absolute()}. Give the path of a folder of pictures.")
    files, strays = [], []
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        # macOS spells accented names differently from other systems.
        parts = [unicodedata.normalize("NFC", part) for part in Path(parent).relative_to(root).parts]
        for name in sorted(name for name in names if not is_hidden(name)):
            stem, suffix = os.path.splitext(unicodedata.normalize("NFC", name))
            if suffix.lower() in SUFFIXES:
                files.append(
                    File(os.path.join(parent, name), "".join(parts[:1]), "/".join([*parts[1:], stem]))
                )
            else:
                strays.append(name)
    if not files:
        raise FileNotFoundError(
            f"No pictures in {root.absolute()}. These count: {' '.join(sorted(SUFFIXES))}."
        )
    if strays:
        rank_zero_info(f"{root}: left out {len(strays)} file(s) of other types, such as {strays[0]!r}.")
    return files


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """An open picture, whose faults are reported with its path."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the picture {path} ({error}). Replace or remove it.") from error


def read_image(path: str) -> Image.Image:
    """A picture as a viewer shows it: upright, 8-bit RGB, on white where it is transparent."""
    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError(
                f"{path} holds floating-point pixels of unknown range. Save it with 8 or 16 bits."
            )
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
