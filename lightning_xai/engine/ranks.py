"""Working in step with the other processes of a DDP run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

T = TypeVar("T")


class OtherRankFailed(RuntimeError):
    """Raised on the ranks that were well, once all ranks know of the failure."""


@dataclass
class Ranks:
    rank: int = 0
    size: int = 1
    _working: bool = False
    _failure_shared: bool = False

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Call it only inside `together`."""
        return [value] if self.size == 1 else self._exchange(value, None)

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on all ranks. A rank that fails answers the others' next gather with its error."""
        if self.size == 1 or self._working:
            return work()
        self._working, self._failure_shared = True, False
        try:
            result = work()
        except Exception as error:
            if not self._failure_shared:
                self._exchange(None, f"{type(error).__name__}: {error}")
            raise
        finally:
            self._working = False
        self.gather(None)
        return result

    def _exchange(self, value: Any, failure: str | None) -> list[Any]:
        answers: list[Any] = [None] * self.size
        dist.all_gather_object(answers, (value, failure))
        for rank, (_, reason) in enumerate(answers):
            if reason is not None and failure is None:
                self._failure_shared = True
                raise OtherRankFailed(f"The audit failed on rank {rank}. {reason}")
        return [value for value, _ in answers]

    def share_buffers(self, model: nn.Module) -> None:
        """BatchNorm statistics can differ between ranks. Audit rank 0's, which a checkpoint holds."""
        if self.size == 1:
            return
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        buffers = [buffer for buffer in model.buffers() if id(buffer) in stored and not buffer.is_inference()]
        first = self.gather([buffer.cpu() for buffer in buffers] if self.rank == 0 else [])[0]
        for buffer, value in zip(buffers, first, strict=True):
            if buffer.shape == value.shape and 0 not in buffer.stride():
                buffer.data.copy_(value)
