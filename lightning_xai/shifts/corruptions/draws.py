"""Random numbers that belong to a sample, whatever its batch or device."""

import operator
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


class Draws:
    """One stream per image. Every method returns shape ``(B, *shape)`` on the images' device.

    Numbers are drawn on the host, since each kind of device has a different generator.
    """

    def __init__(self, seed: int, name: str, severity: int, index: Sequence[int], like: Tensor) -> None:
        self._condition = (seed, zlib.crc32(name.encode()), severity)
        self._index = index
        self._device, self._dtype = like.device, like.dtype

    @cached_property
    def _streams(self) -> list[np.random.Generator]:
        keys = [[operator.index(part) % 2**64 for part in (*self._condition, i)] for i in self._index]
        # Two words for every part, so that different keys cannot run together into the same words.
        return [np.random.default_rng(words) for words in np.array(keys, np.uint64).view(np.uint32)]

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        values = [stream.random(shape, np.float32) for stream in self._streams]
        return self._stack(values).to(self._dtype).mul_(high - low).add_(low)

    def normal(self, *shape: int) -> Tensor:
        # Twice as fast as numpy's sampler. Half a float32 step keeps the lowest draw off minus infinity.
        return self.uniform(-1, 1, *shape).add_(2**-24).erfinv_().mul_(2**0.5)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Whole numbers from ``low`` to ``high - 1``."""
        return self._stack([stream.integers(low, high, shape, np.int32) for stream in self._streams])

    def _stack(self, values: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(values)).to(self._device)
