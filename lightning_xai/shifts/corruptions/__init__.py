"""The 15 common corruptions of Hendrycks and Dietterich (2019), on batches of tensors."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from lightning_xai.shifts.corruptions import blur, digital, noise, weather
from lightning_xai.shifts.corruptions.draws import Draws
from lightning_xai.shifts.corruptions.pixels import to_levels, truncate
from lightning_xai.shifts.corruptions.recipe import Recipe

__all__ = ["NAMES", "SEVERITIES", "check", "corrupt"]

_RECIPES: dict[str, Recipe] = {
    "gaussian_noise": noise.gaussian_noise,
    "shot_noise": noise.shot_noise,
    "impulse_noise": noise.impulse_noise,
    "defocus_blur": blur.defocus_blur,
    "glass_blur": blur.glass_blur,
    "motion_blur": blur.motion_blur,
    "zoom_blur": blur.zoom_blur,
    "snow": weather.snow,
    "frost": weather.frost,
    "fog": weather.fog,
    "brightness": weather.brightness,
    "contrast": digital.contrast,
    "elastic_transform": digital.elastic_transform,
    "pixelate": digital.pixelate,
    "jpeg_compression": digital.jpeg_compression,
}
NAMES: tuple[str, ...] = tuple(_RECIPES)
SEVERITIES: tuple[int, ...] = (1, 2, 3, 4, 5)

# Undoing a normalisation leaves pixels slightly outside [0, 1].
_RANGE_SLACK = 1e-3
# Values worked on at once. A CPU is fastest on what fits its cache; elsewhere this only bounds memory.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**19, 2**24


def check(name: str, severity: int) -> None:
    """Raise a ``ValueError`` that lists the valid choices, unless this corruption and severity exist."""
    if name not in NAMES:
        raise ValueError(f"Unknown corruption {name!r}. Choose one of: {', '.join(NAMES)}.")
    if isinstance(severity, bool) or not isinstance(severity, Integral) or severity not in SEVERITIES:
        raise ValueError(f"The severity must be one of 1, 2, 3, 4, 5, not {severity!r}.")


def corrupt(
    images: Tensor, name: str, severity: int, seed: int = 0, index: Sequence[int] | None = None
) -> Tensor:
    """Corrupt a ``(B, C, H, W)`` batch in [0, 1], giving 8-bit values in the input's dtype and on its device.

    Image ``i`` draws its randomness from ``(seed, name, severity, index[i])`` alone, and ``index`` defaults
    to ``range(B)``. An image that holds a non-finite value comes back as all NaN.
    """
    check(name, severity)
    _check_layout(images, name)
    index = range(len(images)) if index is None else index
    if len(index) != len(images):
        raise ValueError(f"`index` needs one entry per image: got {len(index)} for {len(images)} images.")
    result = torch.empty_like(images)
    if len(images) == 0:
        return result

    images = images.detach()
    finite = _finite_and_in_range(images)
    recipe = _RECIPES[name]
    settings = recipe.settings(severity, *images.shape[-2:])
    step = max(1, (_CPU_CHUNK if images.is_cpu else _ACCELERATOR_CHUNK) // images[0].numel())
    for start in range(0, len(images), step):
        rows = slice(start, start + step)
        pixels = _working_copy(images[rows])
        draws = Draws(seed, name, severity, index[rows], like=pixels)
        result[rows] = truncate(recipe.apply(pixels, draws, *settings))
    return result if finite.all() else result.masked_fill_(~finite[:, None, None, None], torch.nan)


def _check_layout(images: Tensor, name: str) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(f"Corruptions need a torch.Tensor, not {type(images).__name__}.")
    if images.ndim != 4 or 0 in images.shape[1:]:
        raise ValueError(
            f"Corruptions need a batch of images of shape (B, C, H, W), not {tuple(images.shape)}. "
            "For one image, pass images[None]."
        )
    if not images.is_floating_point():
        raise ValueError(
            f"Corruptions need floats in [0, 1], not {images.dtype}. Divide 8-bit images by 255."
        )
    channels, _, width = images.shape[1:]
    if channels > 4 and width in (1, 3):
        raise ValueError(
            f"Corruptions need shape (B, C, H, W), but {tuple(images.shape)} has its channels last. "
            "Pass images.permute(0, 3, 1, 2)."
        )
    if _RECIPES[name].needs_colour and channels not in (1, 3):
        others = ", ".join(other for other, recipe in _RECIPES.items() if not recipe.needs_colour)
        raise ValueError(
            f"{name} needs grey or RGB images (1 or 3 channels), not {channels} channels. "
            f"These take any number: {others}."
        )


def _finite_and_in_range(images: Tensor) -> Tensor:
    """Say which images are finite, and refuse the batch if one of those leaves [0, 1]."""
    low, high = images.amin((1, 2, 3)), images.amax((1, 2, 3))
    finite = low.isfinite() & high.isfinite()
    if (finite & ((low < -_RANGE_SLACK) | (high > 1 + _RANGE_SLACK))).any():
        raise ValueError(
            f"Corruptions need pixels in [0, 1], but these span [{low[finite].min():.4g}, "
            f"{high[finite].max():.4g}]. Undo the normalisation first, or divide 8-bit values by 255."
        )
    return finite


def _working_copy(images: Tensor) -> Tensor:
    pixels = images.to(torch.promote_types(images.dtype, torch.float32)).contiguous()
    pixels = pixels.nan_to_num(0.0).clamp_(0, 1)
    # A 16-bit float misses k/255 by up to half a level, which truncation would turn into a whole one.
    return to_levels(pixels).div_(255) if images.element_size() < 4 else pixels
