"""Which of Captum's classes can be explainers, and which of their arguments are the user's to set."""

import inspect
from collections.abc import Mapping
from typing import Any

import captum.attr

# Arguments that we supply, or that would make the result something other than one map for each sample.
RESERVED = (
    "forward_func model device_ids inputs target additional_forward_args return_convergence_delta "
    "return_input_shape attribute_to_layer_input"
).split()
# These take a set of baselines for each sample, where the others take one.
BASELINE_SETS = "DeepLiftShap GradientShap LayerGradientShap NeuronDeepLiftShap NeuronGradientShap".split()
RELU_RULES = "Deconvolution GuidedBackprop GuidedGradCam NeuronDeconvolution NeuronGuidedBackprop".split()


def attribution_class(method: str | type) -> Any:
    found = (
        getattr(captum.attr, method.removeprefix("captum.attr."), None) if isinstance(method, str) else method
    )
    if not _explains(found):
        choices = ", ".join(name for name in captum.attr.__all__ if _explains(getattr(captum.attr, name)))
        raise ValueError(
            f"{method!r} is not a Captum class that attributes a tensor of inputs. Give a class, not an "
            f"instance, or one of these names: {choices}."
        )
    if issubclass(found, captum.attr.FeaturePermutation):  # type: ignore[arg-type]
        raise ValueError(
            "Permuting features swaps them between samples, so a map would depend on its batch. Use "
            "`FeatureAblation` or `LayerFeatureAblation`."
        )
    return found


def _explains(method: Any) -> bool:
    is_class = isinstance(method, type) and issubclass(method, captum.attr.Attribution)
    return is_class and hasattr(method, "attribute") and "inputs" in arguments(method.attribute)


def arguments(function: Any) -> dict[str, inspect.Parameter]:
    found = inspect.signature(function).parameters.items()
    return {
        name: p for name, p in found if name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


def check_arguments(
    method: type, where: str, given: Mapping[str, Any], takes: Mapping[str, inspect.Parameter]
) -> None:
    free = [name for name in takes if name not in RESERVED]
    if unknown := [name for name in given if name not in free]:
        raise ValueError(
            f"`{where}` of {method.__name__} cannot set {unknown[0]!r}. "
            f"It can set: {', '.join(free) or 'nothing'}."
        )
    for name in free:
        if takes[name].default is inspect.Parameter.empty and name not in (*given, "layer", "baselines"):
            raise ValueError(f'{method.__name__} needs `{where}={{"{name}": ...}}`.')
