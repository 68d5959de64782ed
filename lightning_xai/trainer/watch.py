"""Watches the first step of a validation, and holds what it shows about each audit's adapter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.doubt import Doubt, Uncallable
from lightning_xai.detect.step import Step
from lightning_xai.engine.audit import BaseAudit
from lightning_xai.engine.ranks import Ranks
from lightning_xai.trainer import lookups


class Watch:
    """The step is never called for an audit's sake, since it updates the user's metrics and files."""

    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self.trainer, self.ranks = trainer, ranks
        self._step: Step | None = None
        self._adapters: list[Adapter] = []
        self._found: dict[Adapter, dict[str, Any] | Exception] = {}
        self._seen = False

    def start(self, batch: Any, audits: Sequence[BaseAudit]) -> None:
        """Each audited validation is watched, since averaged weights often take over after a warm-up."""
        trainer, module = self.trainer, self.trainer.lightning_module
        self._adapters = [
            one for one in dict.fromkeys(a.adapter or Adapter() for a in audits) if one.follow_step
        ]
        if self._adapters:
            precision = lookups.runtime(trainer, "val", self.ranks, {}).precision
            self._step = Step(module, batch, trainer.strategy.root_device, precision)

    def stop(self) -> Step | None:
        step, self._step = self._step, None
        if step:
            step.stop()
        return step

    def finish(self) -> None:
        """Compares now, while the weights are the step's. A refusal waits until all ranks can raise it."""
        if step := self.stop():
            self._seen = True
            with lookups.as_validation(self.trainer):
                for adapter in self._adapters:
                    try:
                        self._found[adapter] = step.settle(adapter)
                    except Exception as error:
                        self._found[adapter] = error

    def settled(self, stated: Adapter, own_data: Any) -> Adapter:
        """The same on every rank."""
        # Such an `unpack` is written for other batches than the step's.
        other = own_data is not None and all(
            own_data is not one for one in lookups.loaders(self.trainer).values()
        )
        found = {} if other and stated.unpack else self._found.get(stated, {})
        everywhere: list[Any] = self.ranks.gather(str(found) if isinstance(found, Exception) else found)
        if isinstance(found, Exception):
            raise found
        if refusal := next((one for one in everywhere if isinstance(one, str)), None):
            raise ValueError(refusal)
        return replace(stated, **everywhere[0])

    def may_settle(self, error: Exception) -> bool:
        """Whether a refusal can wait for the first step, in a fit that had no sanity check."""
        waiting = isinstance(error, Doubt) and not self._seen and self.trainer.enable_validation
        # A model that cannot be called is seldom saved by its step, unless this run has got by before.
        return waiting and (self.trainer.global_step > 0 or not isinstance(error, Uncallable))
