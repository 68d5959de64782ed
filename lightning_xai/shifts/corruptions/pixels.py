"""8-bit levels and grey values."""

from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

# In levels. Float error must not take a pixel that a corruption left alone down to the level below.
_ROUNDING_MARGIN = 2e-3


def to_levels(images: Tensor) -> Tensor:
    """The nearest of the levels 0 to 255, as floats."""
    return images.mul(255).round_()


def truncate(images: Tensor) -> Tensor:
    """Clip to [0, 1] and round down to 8 bits, as storing the published data sets did."""
    return images.mul(255).add_(_ROUNDING_MARGIN).clamp_(0, 255).floor_().div_(255)


def luminance(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else rgb_to_grayscale(images)
