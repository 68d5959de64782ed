"""Images divide into square patches. A masked pixel is zero after normalisation."""

import base64
import copy
import io
import math
from collections.abc import Callable, Mapping

import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import View
from lightning_xai.metrics import spectrum
from lightning_xai.metrics.maps import resize

MAX_REGRESSORS = 4096
MAX_DRAWN_SIDE = 128
NORMALISE = (
    "Add `adapter=Adapter(mean=(...), std=(...))` with the values that you normalise by, for pixels in "
    "[0, 1]: divide values meant for 0 to 255 by 255. Plain images of 0 to 255 have `mean=0, std=1 / 255`."
)
UNKNOWN = (
    "The images are not in [0, 1] and their normalisation was not found, so they cannot be corrupted as "
    f"pixels. {NORMALISE}"
)


class Image(Modality):
    name = "image"
    unit = "pixels"
    # The rows and columns of patches, where a user's selection sets them.
    _patches: tuple[int, ...] = ()

    @property
    def grid(self) -> tuple[int, ...]:
        return self.shape[1:]

    def _cells(self, like: Tensor) -> tuple[Tensor, int]:
        """The patch of each pixel, and the number of patches. Edge patches may be smaller."""
        # 4 pixels at 32 px and 16 at 224 px, as in the stability paper.
        side = self.patch_size or math.ceil(max(self.grid) / (14 if max(self.grid) >= 112 else 8))
        lines, counts = [], []
        for axis, length in enumerate(like.shape[-2:]):
            size = math.ceil(length / self._patches[axis]) if self._patches else side
            count = self._patches[axis] if self._patches else math.ceil(length / size)
            pixels = torch.arange(length, device=like.device)
            # Equal patches of that size may fill fewer cells than the grid has.
            lines.append(pixels // size if math.ceil(length / size) == count else pixels * count // length)
            counts.append(count)
        return lines[0][:, None] * counts[1] + lines[1], counts[0] * counts[1]

    def valid(self, inputs: Inputs) -> Tensor:
        return inputs.values.new_ones(len(inputs), self._cells(inputs.values)[1], dtype=torch.bool)

    def pool(self, attribution: Tensor) -> Tensor:
        cells, count = self._cells(attribution)
        # In float64, so that the order of a GPU's atomic additions cannot reorder the patches.
        pixels = attribution.sum(1).flatten(1).double()
        return pixels.new_zeros(len(pixels), count).index_add_(1, cells.flatten(), pixels).to(attribution)

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        cells, count = self._cells(inputs.values)
        area = torch.bincount(cells.flatten(), minlength=count)
        return (scores / area)[:, cells].unsqueeze(1)

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        pixels = keep[:, self._cells(inputs.values)[0]].unsqueeze(1)
        return inputs.with_values(torch.where(pixels, inputs.values, 0))

    def magnitude(self, attribution: Tensor) -> Tensor:
        return attribution.abs().sum(1)

    def draw(self, probe: Probe, row: int, maps: Mapping[str, Tensor], label: str) -> list[View]:
        def picture() -> str:
            values, known = probe.inputs.values[row : row + 1], self.normalisation
            return _png(known.undo(values)[0] if known and known.explains(values) else _stretched(values[0]))

        image = probe.remember(("picture", row), picture)
        heats = {name: _png(_stretched(own[row], 0.99)[None]) for name, own in maps.items()}
        return [View(label, image)] + [View(n, image, heat, explainer=n) for n, heat in heats.items()]

    def chunk_size(self, device: torch.device) -> int:
        numbers, most = (2**20, 64) if device.type == "cpu" else (2**22, 512)
        return min(max(numbers // math.prod(self.shape), 2), most)

    def default_shifts(self, note: Callable[[str], None]) -> Mapping[str, str]:
        if self.normalisation is None:
            note(f"The default corruptions were left out. {UNKNOWN}")
            return {}
        return {name: name for name in ("gaussian_noise", "defocus_blur", "contrast")}

    def pixels(self, inputs: Inputs) -> Tensor:
        if self.normalisation is None:
            raise ValueError(UNKNOWN)
        if not self.normalisation.explains(inputs.values):
            raise ValueError(
                f"Undoing the normalisation with mean {self.normalisation.mean} and std "
                f"{self.normalisation.std} does not give pixels in [0, 1], so the images cannot be "
                f"corrupted. {NORMALISE}"
            )
        pixels = self.normalisation.undo(inputs.values)
        return torch.where(pixels.isfinite(), pixels.clamp(0, 1), torch.nan)

    def align(self, inputs: Inputs, maps: Tensor, other: Inputs, other_maps: Tensor) -> tuple[Tensor, Tensor]:
        return super().align(inputs, maps, other, resize(other_maps[:, None], maps.shape[1:]))

    def divided_like(self, selected: Tensor) -> Modality:
        most = (len(self.sample), *self.grid)
        fits = selected.ndim == 3 and all(0 < a <= b for a, b in zip(selected.shape, most, strict=True))
        if not fits or len(selected) != most[0]:
            raise ValueError(
                f"For inputs of shape {tuple(self.sample.values.shape)}, `selected` must have shape "
                f"({most[0]}, rows, columns), not {tuple(selected.shape)}."
            )
        other = copy.copy(self)
        other._patches = selected.shape[1:]
        return other

    def _design_size(self) -> tuple[int, int]:
        step = math.ceil(math.sqrt(math.prod(self.shape) / MAX_REGRESSORS))
        return math.ceil(self.grid[0] / step), math.ceil(self.grid[1] / step)

    def design(self, inputs: Inputs) -> Tensor:
        return F.adaptive_avg_pool2d(inputs.values, self._design_size()).flatten(1)

    def unpooled(self, inputs: Inputs, design: Tensor) -> Tensor:
        return inputs.values.flatten(1) if inputs.values.shape[1:] == self.shape else design

    def coarser(self, design: Tensor, level: int) -> Tensor | None:
        if not level:
            return design
        height, width = self._design_size()
        if max(height, width) >> level < 2:
            return None
        images = design.view(-1, self.shape[0], height, width)
        return F.avg_pool2d(images, min(2**level, height, width), ceil_mode=True).flatten(1)

    def statistics(self, inputs: Inputs) -> dict[str, Tensor]:
        # Two views, since clean images vary far more in tone, which would hide a change of texture.
        return {"input": spectrum.texture(inputs.values), "tone": spectrum.tone(inputs.values)}


def _png(image: Tensor) -> str:
    """A (C, H, W) image in [0, 1], in Base64."""
    image = (image if len(image) == 3 else image.mean(0, keepdim=True)).float().nan_to_num()
    if (side := max(image.shape[1:])) > MAX_DRAWN_SIDE:
        size = [max(1, length * MAX_DRAWN_SIDE // side) for length in image.shape[1:]]
        image = F.interpolate(image[None], size, mode="area")[0]
    levels = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()
    buffer = io.BytesIO()
    PIL.Image.fromarray(levels).save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()


def _stretched(values: Tensor, share: float = 1.0) -> Tensor:
    """To [0, 1], with the top cut at a quantile: a few hot pixels would leave the rest black."""
    values = values.nan_to_num(0, 0, 0)
    low, high = values.min(), values.flatten().kthvalue(max(1, round(share * values.numel()))).values
    high = torch.where(high > low, high, values.max())
    return ((values - low) / (high - low)).nan_to_num().clamp(0, 1)
