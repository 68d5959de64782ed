"""The base of the audits of attribution maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.modality import Modality
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.explainers import choice
from lightning_xai.trainer.callback import Audit


@dataclass(eq=False, repr=False)
class ExplainerAudit(Audit):
    """An audit of attribution maps. Once it is prepared, `active` holds its explainers.

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
    """

    explainers: Sequence[str | Explainer] | None = setting(None, lambda _, given: choice.all_named(given))

    def prepare(self, run: Run) -> None:
        probe = run.probe
        self.active = choice.defaults(probe) if self.explainers is None else choice.all_named(self.explainers)
        for explainer in self.active if self.explainers else ():
            explainer.check(probe)
        if run.task.caveat:
            run.note(run.task.caveat)

    @property
    def explainer_names(self) -> list[str]:
        return [explainer.name for explainer in self.active]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"explainers": {one.name: repr(one) for one in self.active}}


def need_two_features(modality: Modality, message: str) -> None:
    if modality.valid(modality.sample[:1]).shape[1] < 2:
        raise NotApplicable(message)
