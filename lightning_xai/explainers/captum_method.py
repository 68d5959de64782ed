"""Any attribution class of Captum's as an explainer."""

import warnings
from collections.abc import Mapping
from typing import Any

import captum.attr
import torch
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.explainer import Explainer, snake_case
from lightning_xai.core.layers import WHOLE, Layer, check_size, find_module
from lightning_xai.core.private import lrp_epsilon_rule
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import keeping_random_state, random_state, seed_globals
from lightning_xai.core.subject import Subject
from lightning_xai.explainers.captum_classes import (
    BASELINE_SETS,
    RELU_RULES,
    arguments,
    attribution_class,
    check_arguments,
)
from lightning_xai.explainers.captum_model import CaptumModel, LayerProxy, unmarked
from lightning_xai.explainers.layer_search import layers_of

WRAPPED = "attribution_method"
# `ShapleyValues` tries every order of the features.
MAX_EXACT_FEATURES = 8


class Captum(Explainer):
    """A Captum attribution class. The model, the inputs and the target are supplied.

    Args:
        method: The class, or its name in `captum.attr`.
        init: Its constructor's other arguments. `layer` may be a name, and on images defaults to Grad-CAM's.
            For `NoiseTunnel`, `attribution_method` is a class, a name or another `Captum`.
        call: The other arguments of its `attribute`. `feature_mask` may be "patches".
        name: Its name in keys. By default the class's, in snake case.
    """

    def __init__(
        self,
        method: str | type,
        init: Mapping[str, Any] | None = None,
        call: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        self.method = attribution_class(method)
        super().__init__(snake_case(self.method.__name__) if name is None else name)
        self.init, self.call = dict(init or {}), {k: _tuples(v) for k, v in (call or {}).items()}
        takes = arguments(self.method.attribute)
        if WRAPPED in self.init:
            inner = self.init[WRAPPED]
            inner = self.init[WRAPPED] = (
                inner if isinstance(inner, Captum) else Captum._bare(inner, self.call)
            )
            self.call = inner.call | self.call
            takes |= arguments(inner.method.attribute)
        check_arguments(self.method, "init", self.init, arguments(self.method))
        check_arguments(self.method, "call", self.call, takes)

    @staticmethod
    def _bare(method: str | type, call: Mapping[str, Any]) -> "Captum":
        """A wrapped method that was only named. As in Captum, its arguments are among the wrapper's."""
        takes = arguments(attribution_class(method).attribute)
        return Captum(method, call={name: value for name, value in call.items() if name in takes})

    @property
    def _core(self) -> "Captum":
        return self.init.get(WRAPPED, self)

    def _is(self, *kinds: str) -> bool:
        return issubclass(self._core.method, tuple(getattr(captum.attr, kind) for kind in kinds))

    @property
    def spatial(self) -> bool:  # type: ignore[override]
        return self._is("LayerAttribution")

    @property
    def _at_leaf(self) -> bool:
        return self._is("GradientAttribution") and not self.spatial

    def check(self, probe: Probe) -> None:
        subject, name = probe.subject, self._core.method.__name__
        subject.need_response()
        if self._is("GradientAttribution"):
            subject.need_gradients()
        if self._is(*RELU_RULES) and not any(isinstance(m, nn.ReLU) for m in subject.model.modules()):
            raise NotApplicable(f"{name} changes `nn.ReLU` modules, and this model has none. Use `saliency`.")
        self._layer(subject)

    def _layer(self, subject: Subject) -> Layer | nn.Module | None:
        """A grid where the map is made of one, and otherwise the module itself."""
        layer, name = self._core.init.get("layer"), self._core.method.__name__
        if "layer" not in arguments(self._core.method):
            return None
        if not isinstance(layer, str | nn.Module | None):
            raise TypeError(f"`layer` must be one submodule or its name, not {type(layer).__name__}.")
        # A layer with an output for each position of a sequence needs no grid, except for Grad-CAM.
        sequence = subject.modality.present(subject.sample) is not None
        if not self._is("NeuronAttribution") and (not sequence or self._is("LayerGradCam", "GuidedGradCam")):
            found = layers_of(subject)
            chosen, *others = found.views(found.chosen(layer))
            # `GuidedGradCam` enlarges the layer's map by itself.
            if others or (chosen.frame != WHOLE and not self.spatial):
                raise NotApplicable(f"{name} cannot undo the flips or crops in this model. Use `grad_cam`.")
            return chosen
        if layer is None:
            raise ValueError(f'{name} needs a layer here: add `init={{"layer": "its name"}}`.')
        return find_module(subject.model, layer)

    def attribute(self, probe: Probe, target: Tensor) -> Tensor:
        subject, inputs, layer = probe.subject, probe.inputs, self._layer(probe.subject)
        grid = layer if isinstance(layer, Layer) else None
        if grid and grid.layout.tokens:
            check_size(inputs.values, probe.modality.grid)
        at_leaf = self._at_leaf
        hooked = layer is not None or "model" in arguments(self._core.method)
        shown = CaptumModel(probe, target, grid, at_leaf, hooked)
        # Given several samples, `LayerFeatureAblation` mixes up which copy belongs to which.
        batches = not self._is("LayerFeatureAblation")
        values = subject.leaf(inputs) if at_leaf else inputs.values
        parts, done, step = [], 0, 1
        with keeping_random_state(subject.device), subject.without_tf32(), warnings.catch_warnings():
            # The hooks are removed below, and the batch size is set on purpose.
            warnings.filterwarnings("ignore", "Setting (forward, )?backward hooks|Internal batch size")
            while done < len(probe):
                rows = torch.arange(done, min(done + step, len(probe)), device=values.device)
                # Not keyed by the split: a twin repeats its sample's draws, so they do not read as drift.
                seed_globals(probe.seed, "captum", int(probe.index[done]), device=subject.device)
                before = random_state(subject.device)
                with unmarked(subject.model):
                    method = self._built(shown, shown.proxy if grid else layer)
                    parts.append(method.attribute(**self._given(probe, values, rows)).detach())
                # The first sample shows whether the method is random, and how far it multiplies a batch.
                if batches and not done and random_state(subject.device) == before:
                    step = max(1, subject.chunk_size // shown.widest)
                done += len(rows)
        maps = torch.cat(parts)
        if self.spatial and grid:
            return grid.frame.enlarged(maps.sum(1, keepdim=True), values.shape[2:], probe.modality.grid)
        return probe.modality.arrange(maps)

    def _built(self, shown: CaptumModel, layer: Any) -> Any:
        if self._core is not self:
            return self.method(**self.init | {WRAPPED: self._core._built(shown, layer)})
        if isinstance(layer, LayerProxy) and self._is("LRP"):
            layer.rule = lrp_epsilon_rule()
        return self.method(shown, **self.init | ({} if layer is None else {"layer": layer}))

    def _given(self, probe: Probe, values: Tensor, rows: Tensor) -> dict[str, Any]:
        """The arguments of `attribute` for some of the samples."""
        takes = arguments(self._core.method.attribute)
        native = probe.modality.restore(values[rows]).requires_grad_(
            values.is_floating_point() and self._is("GradientAttribution")
        )
        supplied: dict[str, Any] = {
            "target": 0,
            "additional_forward_args": (rows,),
            "internal_batch_size": probe.subject.chunk_size,
            "perturbations_per_eval": max(1, probe.subject.chunk_size // len(rows)),
        }
        given = {"inputs": native} | {name: value for name, value in supplied.items() if name in takes}
        given |= {k: v.to(native.device) if isinstance(v, Tensor) else v for k, v in self.call.items()}
        if "baselines" in takes:
            given["baselines"] = self._baselines(probe, values[rows], rows, given.get("baselines"))
        if isinstance(word := self.call.get("feature_mask"), str):
            given["feature_mask"] = _patch_numbers(probe, word)
        if self._is("ShapleyValues"):
            mask = given.get("feature_mask")
            if (count := native[0].numel() if mask is None else len(mask.unique())) > MAX_EXACT_FEATURES:
                raise NotApplicable(
                    f"ShapleyValues tries every order of the features, and {count} are more than its "
                    f"limit of {MAX_EXACT_FEATURES}. Use `ShapleyValueSampling` or `kernel_shap`."
                )
        return given

    def _baselines(self, probe: Probe, values: Tensor, rows: Tensor, given: Any) -> Any:
        """By default those of Integrated Gradients. Except in a set, special tokens stay as they are."""
        modality, several = probe.modality, self._is(*BASELINE_SETS)
        if callable(given):
            return given
        native, given = modality.restore(values), None if given is None else torch.as_tensor(given)
        if self._at_leaf:
            start = modality.leaf_baseline(probe.subject, values, given)
        else:
            start = modality.restore(modality.baseline(values)) if given is None else given.to(values)
        start = start if start.ndim == native.ndim else start.expand_as(native)
        if several or self.call.get("draw_baseline_from_distrib"):
            # `DeepLiftShap` refuses a set of one.
            return start if isinstance(given, Tensor) and len(start) > 1 else start[[0, 0]]
        if len(start) not in (1, len(values)):
            raise ValueError(
                f"`baselines` must be a number or shaped like one input, not {tuple(start.shape)}: one "
                "baseline serves every sample."
            )
        return modality.only_features(probe.inputs[rows], start, values)


def _patch_numbers(probe: Probe, word: str) -> Tensor:
    one = probe.inputs[:1]
    if word != "patches" or not probe.modality.grid:
        raise ValueError(f'`feature_mask` must be a tensor or, on images, "patches", not {word!r}.')
    ones = probe.modality.valid(one).float()
    numbers = probe.modality.spread(ones.cumsum(1) - 1, one) / probe.modality.spread(ones, one)
    return probe.modality.restore(numbers.round().long().expand_as(one.values).contiguous())


def _tuples(value: Any) -> Any:
    """YAML has only lists, and Captum takes shapes as tuples."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
