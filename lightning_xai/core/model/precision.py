"""Lightning's precision names as dtypes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from lightning_xai.core import checks

DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
NAMES = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
SHORT_NAMES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def full_name(precision: str | int) -> str:
    return checks.one_of("precision", SHORT_NAMES.get(str(precision), precision), NAMES)


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """cuDNN rounds float32 convolutions to 10 bits by default, which single gradients cannot bear."""
    backend: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if device.type != "cpu":
            # `cudnn.flags` raises once the newer switch has been used, and the older switch does too.
            with suppress(RuntimeError):
                if backend.allow_tf32:
                    stack.callback(setattr, backend, "allow_tf32", True)
                    backend.allow_tf32 = False
            if backend.conv.fp32_precision == "tf32":
                stack.callback(setattr, backend.conv, "fp32_precision", "tf32")
                backend.conv.fp32_precision = "ieee"
        yield


@dataclass(frozen=True)
class Precision:
    name: str

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        return cls(next(f"{name}-true" for name, known in DTYPES.items() if known == dtype))

    @property
    def mixed(self) -> bool:
        return self.name.endswith("mixed")

    @property
    def compute(self) -> torch.dtype:
        """The dtype of convolutions and matrix products."""
        return DTYPES[self.name.split("-")[0]]

    @property
    def storage(self) -> torch.dtype:
        """The dtype of weights and inputs."""
        return torch.float32 if self.mixed else self.compute

    @property
    def exact(self) -> "Precision":
        """For single gradients: in 16 bits their rounding alone would read as drift."""
        return Precision.of(torch.promote_types(self.compute, torch.float32))

    @property
    def is_exact(self) -> bool:
        """Whether the pass that takes gradients also gives the outputs at this precision."""
        return self == self.exact

    @contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(self.storage)
        try:
            with torch.autocast(device.type, self.compute if self.mixed else None, enabled=self.mixed):
                yield
        finally:
            torch.set_default_dtype(default)
