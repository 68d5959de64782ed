"""Any attribution class of Captum's as an explainer."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import captum.attr
import torch
from captum.attr._utils.lrp_rules import EpsilonRule
from torch import Tensor, nn

from lightning_xai.checks import NotApplicable
from lightning_xai.explainers.base import Explainer, snake_case
from lightning_xai.explainers.captum_classes import (
    BASELINE_SETS,
    RELU_RULES,
    arguments,
    attribution_class,
    check_arguments,
)
from lightning_xai.explainers.captum_model import Shown, Tap, unmarked
from lightning_xai.explainers.taps import Layer, find_module
from lightning_xai.features.patches import resize
from lightning_xai.seeding import keeping_random_state, random_state, seed_globals

if TYPE_CHECKING:
    from lightning_xai.engine.model.subject import Subject
    from lightning_xai.engine.probe import Probe
    from lightning_xai.engine.setting import Setting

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

    def _is(self, *kinds: type) -> bool:
        return issubclass(self._core.method, kinds)

    @property
    def spatial(self) -> bool:  # type: ignore[override]
        return self._is(captum.attr.LayerAttribution)

    def check(self, setting: "Setting") -> None:
        subject, name = setting.subject, self._core.method.__name__
        if self._is(captum.attr.GradientAttribution):
            subject.need_gradients()
        if self._is(*RELU_RULES) and not any(isinstance(m, nn.ReLU) for m in subject.model.modules()):
            raise NotApplicable(f"{name} changes `nn.ReLU` modules, and this model has none. Use `saliency`.")
        self._layer(subject)

    def _layer(self, subject: "Subject") -> Layer | nn.Module | None:
        """A grid where the map is made of one, and otherwise the module itself."""
        layer, name = self._core.init.get("layer"), self._core.method.__name__
        if "layer" not in arguments(self._core.method):
            return None
        if not isinstance(layer, str | nn.Module | None):
            raise TypeError(f"`layer` must be one submodule or its name, not {type(layer).__name__}.")
        if not self._is(captum.attr.NeuronAttribution) and (
            not subject.sample.is_text or self._is(captum.attr.LayerGradCam, captum.attr.GuidedGradCam)
        ):
            return subject.layers.chosen(layer)
        if layer is None:
            raise ValueError(f'{name} needs a layer here: add `init={{"layer": "its name"}}`.')
        return find_module(subject.model, layer)

    def attribute(self, probe: "Probe", target: Tensor) -> Tensor:
        subject, inputs, layer = probe.subject, probe.inputs, self._layer(probe.subject)
        grid = layer if isinstance(layer, Layer) else None
        if grid and grid.layout.tokens:
            subject.layers.check_size(inputs)
        embedded = inputs.is_text and self._is(captum.attr.GradientAttribution) and not self.spatial
        hooked = layer is not None or "model" in arguments(self._core.method)
        shown = Shown(subject, inputs, grid, embedded, hooked)
        # Given several samples, `LayerFeatureAblation` does not repeat their targets along with them.
        batches = not self._is(captum.attr.LayerFeatureAblation)
        values = subject.leaf(inputs) if embedded else inputs.values
        parts, done, step = [], 0, 1
        with keeping_random_state(subject.device), subject.without_tf32(), warnings.catch_warnings():
            # Both are about matters that are seen to here.
            warnings.filterwarnings("ignore", "Setting (forward, )?backward hooks|Internal batch size")
            while done < len(probe):
                rows = torch.arange(done, min(done + step, len(probe)), device=values.device)
                # Not keyed by the split: a twin repeats its sample's draws, so they do not read as drift.
                seed_globals(probe.seed, "captum", int(probe.index[done]), device=subject.device)
                before = random_state(subject.device)
                with unmarked(subject.model):
                    method = self._built(shown, shown.tap if grid else layer)
                    parts.append(method.attribute(**self._given(probe, values, target, rows)).detach())
                # The first sample shows whether the method is random, and how far it multiplies a batch.
                if batches and not done and random_state(subject.device) == before:
                    step = max(1, subject.chunk_size // shown.widest)
                done += len(rows)
        maps = torch.cat(parts)
        if self.spatial and grid:
            return resize(maps.sum(1, keepdim=True), values.shape[2:])
        return inputs.arrange(maps)

    def _built(self, shown: Shown, layer: Any) -> Any:
        if self._core is not self:
            return self.method(**self.init | {WRAPPED: self._core._built(shown, layer)})
        if isinstance(layer, Tap) and self._is(captum.attr.LRP):
            layer.rule = EpsilonRule()
        return self.method(shown, **self.init | ({} if layer is None else {"layer": layer}))

    def _given(self, probe: "Probe", values: Tensor, target: Tensor, rows: Tensor) -> dict[str, Any]:
        """The arguments of `attribute` for some of the samples."""
        inputs, takes = probe.inputs[rows], arguments(self._core.method.attribute)
        native = inputs.restore(values[rows]).requires_grad_(
            values.is_floating_point() and self._is(captum.attr.GradientAttribution)
        )
        supplied: dict[str, Any] = {
            "target": target[rows],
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
        if self._is(captum.attr.ShapleyValues):
            mask = given.get("feature_mask")
            if (count := native[0].numel() if mask is None else len(mask.unique())) > MAX_EXACT_FEATURES:
                raise NotApplicable(
                    f"ShapleyValues tries every order of the features, and {count} are more than its "
                    f"limit of {MAX_EXACT_FEATURES}. Use `ShapleyValueSampling` or `kernel_shap`."
                )
        return given

    def _baselines(self, probe: "Probe", values: Tensor, rows: Tensor, given: Any) -> Any:
        """By default those of Integrated Gradients. Except in a set, special tokens stay as they are."""
        inputs, several = probe.inputs[rows], self._is(*BASELINE_SETS)
        if callable(given):
            return given
        if given is None:
            start = inputs.restore(probe.features.baseline(values))
        else:
            start = torch.as_tensor(given).to(values)
            start = (
                start
                if start.ndim == inputs.restore(values).ndim
                else start.expand_as(inputs.restore(values))
            )
        if several or self.call.get("draw_baseline_from_distrib"):
            # `DeepLiftShap` refuses a set of one.
            return start if isinstance(given, Tensor) and len(start) > 1 else start[[0, 0]]
        if len(start) not in (1, len(values)):
            raise ValueError(
                f"`baselines` must be a number or shaped like one input, not {tuple(start.shape)}: one "
                "baseline serves every sample."
            )
        if not inputs.is_text:
            return start
        valid = probe.features.valid(inputs)
        return torch.where(valid[..., None] if values.ndim == 3 else valid, start, values)


def _patch_numbers(probe: "Probe", word: str) -> Tensor:
    one = probe.inputs[:1]
    if word != "patches" or not one.is_image:
        raise ValueError(f'`feature_mask` must be a tensor or, on images, "patches", not {word!r}.')
    ones = probe.features.valid(one).float()
    numbers = probe.features.spread(ones.cumsum(1) - 1, one) / probe.features.spread(ones, one)
    return one.restore(numbers.round().long().expand_as(one.values))


def _tuples(value: Any) -> Any:
    """YAML has only lists, and Captum takes shapes as tuples."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
