"""Explainers by name, and the default choice for a model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.probe import Probe
from lightning_xai.explainers.grad_cam import GradCAM
from lightning_xai.explainers.integrated_gradients import IntegratedGradients
from lightning_xai.explainers.perturbation import KernelShap, Lime
from lightning_xai.explainers.random_attribution import RandomAttribution
from lightning_xai.explainers.rollout import AttentionRollout
from lightning_xai.explainers.saliency import Saliency

BUILT_IN: dict[str, type[Explainer]] = {
    "saliency": Saliency,
    "integrated_gradients": IntegratedGradients,
    "grad_cam": GradCAM,
    "attention_rollout": AttentionRollout,
    "lime": Lime,
    "kernel_shap": KernelShap,
    "random": RandomAttribution,
}


def named(explainer: Explainer | str) -> Explainer:
    if isinstance(explainer, Explainer):
        return explainer
    if not isinstance(explainer, str) or explainer not in BUILT_IN:
        raise ValueError(
            f"{explainer!r} is not an explainer. Choose from {', '.join(BUILT_IN)}, or give an "
            "`Explainer` object; `Captum(method)` makes one of any Captum class."
        )
    return BUILT_IN[explainer]()


def all_named(explainers: Sequence[Explainer | str] | Explainer | str) -> list[Explainer]:
    several = isinstance(explainers, Sequence) and not isinstance(explainers, str)
    found = [named(one) for one in cast(Sequence[Explainer | str], explainers if several else [explainers])]
    names = [explainer.name for explainer in found]
    if not found:
        raise ValueError("`explainers` is empty. Leave it unset for the default ones.")
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f'Two explainers are called {repeated!r}. Give one another with `name="..."`.')
    return found


def defaults(probe: Probe) -> list[Explainer]:
    """Saliency, and the first that applies of roll-out, Grad-CAM and Integrated Gradients; or else LIME."""
    if defaults not in probe.subject.memo:
        probe.subject.memo[defaults] = _chosen(probe)
    return probe.subject.memo[defaults]


def _chosen(probe: Probe) -> list[Explainer]:
    try:
        Saliency().check(probe)
    except NotApplicable as refusal:
        try:
            Lime().check(probe)
        except NotApplicable as error:
            raise NotApplicable(" ".join(dict.fromkeys(map(str, (refusal, error))))) from refusal
        probe.subject.notes.append("Gradients would miss a part of this model's response, so LIME is used.")
        return [Lime()]
    return [Saliency(), _second(probe)]


def _second(probe: Probe) -> Explainer:
    for option in (AttentionRollout(), GradCAM()):
        with suppress(NotApplicable):
            option.check(probe)
            return option
    return IntegratedGradients()
