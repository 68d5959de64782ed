"""The model under audit, as the engine calls it."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.checks import NotApplicable
from lightning_xai.engine import calling, modes
from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.isolation import is_out_of_memory
from lightning_xai.engine.precision import Precision
from lightning_xai.engine.reading import Reading
from lightning_xai.engine.view import OtherPath, Survey, View
from lightning_xai.explainers.layers import Layers
from lightning_xai.features.base import widen
from lightning_xai.features.inputs import Inputs

# Below this many weights, building the faster view costs more than it saves.
VIEW_WEIGHTS = 100_000


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


def weights_of(model: nn.Module) -> list[nn.Parameter]:
    """A lazy layer that is never called has none yet."""
    return [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]


def default_chunk(inputs: Inputs, device: torch.device) -> int:
    """Enough inputs to keep the device busy, and few enough for their gradients to fit in it."""
    size, cpu = inputs.values[0].numel(), device.type == "cpu"
    if inputs.is_text:
        return 32 if cpu else 64
    if inputs.is_image:
        return min(max(2**20 // size, 2), 64) if cpu else min(max(2**22 // size, 2), 512)
    return min(max(2**16 // size, 32), 4096)


class Subject:
    """Calls the model in chunks, at the chosen precision, through a faster view where one is verified.

    Outputs are always (B, width) and at least float32. Use it only inside `isolated`.
    """

    reading: Reading

    def __init__(
        self,
        model: nn.Module,
        adapter: Adapter,
        sample: Inputs,
        precision: str | None,
        chunk_size: int | None,
        widths: Collection[int] = (),
    ) -> None:
        """`widths` are the numbers of outputs that the labels suggest."""
        self.model = model
        self.device = sample.values.device
        self.stored = next(
            (p.dtype for p in model.parameters() if p.is_floating_point()), widen(sample.values).dtype
        )
        self.precision = Precision(precision) if precision else Precision.of(self.stored)
        self.chunk_size = chunk_size or default_chunk(sample, self.device)
        finite = (
            sample.values.flatten(1).isfinite().all(1) if sample.values.ndim > 1 else sample.values.isfinite()
        )
        self.sample = (sample[finite] if finite.any() else sample)[: min(4, self.chunk_size)]
        self._casts: dict[torch.dtype, modes.Swap] = {}
        self._mends: list[TorchFunctionMode] = []
        self._thawed = False
        self._no_grad = modes.NoticeNoGrad()
        self._keep_graph: modes.KeepGraph | None = None
        self._find_call(adapter, widths)

    def _find_call(self, adapter: Adapter, widths: Collection[int]) -> None:
        errors = []
        for call in calling.ways_to_call(self.model, adapter, self.sample):
            self._call = call
            try:
                with torch.enable_grad():
                    output = self._invoke(self.sample, self.precision.exact, self._no_grad)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
                continue
            if calling.has_choice(output, len(self.sample)) and self.sample.values.is_floating_point():
                # Which output feeds which shows in the graph, and a frozen model builds none by itself.
                traced = self.sample.with_values(self.sample.values.detach().requires_grad_())
                with torch.enable_grad(), suppress(RuntimeError):
                    output = self._invoke(traced, self.precision.exact, modes.KeepGraph(self.model, True))
            self._pick, self.doubt = calling.output_reader(output, len(self.sample), widths)
            self.sample_outputs = widen(self._pick(output)).reshape(len(self.sample), -1)
            return
        raise RuntimeError(
            f"Calling the model on inputs of shape {tuple(self.sample.restore(self.sample.values).shape)} "
            f"failed: {errors[0]}\nIf your steps reshape or unpack the batch first, say so with "
            f"{calling.FORWARD_LINE} or `Adapter(unpack=lambda batch: (inputs, labels))`."
        ) from errors[0]

    def _invoke(self, inputs: Inputs, precision: Precision, mode: TorchFunctionMode | None = None) -> Any:
        if inputs.values.is_floating_point():
            # A copy, since a model may work in place on its input.
            inputs = inputs.with_values(inputs.values.to(precision.storage, copy=True))
        extras = {
            k: v.to(precision.storage) if v.is_floating_point() else v for k, v in inputs.extras.items()
        }
        with ExitStack() as stack:
            stack.enter_context(precision.active(self.device))
            if precision.storage != self.stored:
                stack.enter_context(
                    self._casts.setdefault(precision.storage, modes.cast(self.stored, precision.storage))
                )
            for mend in self._mends:
                stack.enter_context(mend)
            if self._keep_graph and torch.is_grad_enabled():
                stack.enter_context(self._keep_graph)
            if mode is not None:
                stack.enter_context(mode)
            if (embedded := inputs.embedded) is not None:
                stack.enter_context(
                    self.embedding.register_forward_hook(lambda *_: embedded.to(precision.storage).clone())
                )
            try:
                return self._call(replace(inputs, extras=extras))
            except RuntimeError as error:
                if "inference tensor" not in str(error).lower() or self._thawed:
                    raise
        self._mends.append(modes.thaw())
        self._thawed = True
        return self._invoke(inputs, precision, mode)

    def _outputs(self, inputs: Inputs, precision: Precision, mode: TorchFunctionMode | None) -> Tensor:
        return widen(self._pick(self._invoke(inputs, precision, mode))).reshape(len(inputs), -1)

    def call(self, inputs: Inputs, *, exact: bool = False, plain: bool = False) -> Tensor:
        """One model call. `exact` is at least float32; `plain` runs the model's own operations."""
        precision = self.precision.exact if exact else self.precision
        if plain or self.view is None:
            return self._outputs(inputs, precision, None)
        with suppress(OtherPath):
            outputs = self._outputs(inputs, precision, self.view.at(precision.compute))
            self.view.check_settled()
            return outputs
        self.view = None
        return self._outputs(inputs, precision, None)

    def chunks(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_size) for start in range(0, count, self.chunk_size))

    @torch.no_grad()
    def outputs(self, inputs: Inputs, *, exact: bool = False) -> Tensor:
        return torch.cat([self.call(inputs[rows], exact=exact) for rows in self.chunks(len(inputs))])

    def leaf(self, inputs: Inputs) -> Tensor:
        """What gradients are taken against: the inputs, or the tokens' embeddings."""
        if not inputs.is_text:
            return inputs.values
        with torch.no_grad():
            return widen(self.embedding.forward(inputs.values))

    @staticmethod
    def with_leaf(inputs: Inputs, leaf: Tensor) -> Inputs:
        return replace(inputs, embedded=leaf) if inputs.is_text else inputs.with_values(leaf)

    @cached_property
    def embedding(self) -> nn.Module:
        """The embedding that is handed the token ids."""
        found = []

        def watch(module: nn.Module, args: Any) -> None:
            if (
                args
                and args[0].shape == self.sample.values.shape
                and bool((args[0] == self.sample.values).all())
            ):
                found.append(module)

        with ExitStack() as stack, torch.no_grad():
            for module in self.model.modules():
                if isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_pre_hook(watch))
            self.call(self.sample, plain=True)
        if not found:
            raise NotApplicable(
                "Gradients on tokens need an `nn.Embedding` that takes the ids. Use `lime` instead."
            )
        return found[0]

    def need_gradients(self) -> None:
        """Refuse a model that has none, rather than report zeros."""
        if not self._differentiable:
            raise NotApplicable(
                "The model's output has no gradient with respect to its input. Use `lime` or `kernel_shap`."
            )

    @cached_property
    def _differentiable(self) -> bool:
        if self._no_grad.noticed:
            # With one branch cut off there would still be a gradient, but not the model's.
            self._keep_graph = modes.KeepGraph(self.model, through_detach=False)
            vars(self).pop("_probed", None)
        if self._probed[1] is None:
            self._keep_graph = modes.KeepGraph(self.model, through_detach=True)
            del self._probed
        return self._probed[1] is not None

    def _differentiate(self, mode: TorchFunctionMode) -> tuple[Tensor, Tensor | None]:
        one = self.sample[:1]
        try:
            leaf = self.leaf(one).detach().requires_grad_()
        except NotApplicable:
            return self._outputs(one, self.precision.exact, mode).detach(), None
        with torch.enable_grad(), self.without_tf32():
            try:
                outputs = self._outputs(self.with_leaf(one, leaf), self.precision.exact, mode)
            except RuntimeError as error:
                if "numpy()" not in str(error):
                    raise
                return self.sample_outputs[:1].detach(), None
            if not outputs.requires_grad:
                return outputs, None
            return outputs.detach(), torch.autograd.grad(outputs[0, 0], leaf, allow_unused=True)[0]

    @cached_property
    def _probed(self) -> tuple[Tensor, Tensor | None, Survey]:
        survey = Survey()
        return *self._differentiate(survey), survey

    @property
    def kinked(self) -> bool:
        """Whether the gradient jumps, as it does under ReLU and max-pooling."""
        return self._probed[2].kinked

    @cached_property
    def view(self) -> View | None:
        """The fastest view that gives the model's own outputs and gradients, if any does."""
        weights = [p for p in weights_of(self.model) if p.ndim == 4 or self.precision.mixed]
        if sum(p.numel() for p in weights) < VIEW_WEIGHTS:
            return None
        outputs, gradient, survey = self._probed
        for channels_last in (True, False):
            view = View(survey.folds(), channels_last)
            # A model that calls `.view`, or recomputes in its backward pass, may refuse it.
            with suppress(RuntimeError, OtherPath):
                seen, seen_gradient = self._differentiate(view.at(self.precision.exact.compute))
                view.check_settled()
                # Rounding tips a few ReLUs, so gradients agree less closely than outputs.
                if _close(seen, outputs, 1e-4) and _close(seen_gradient, gradient, 0.02):
                    return view
        return None

    @cached_property
    def layers(self) -> Layers:
        return Layers(self)

    @contextmanager
    def without_tf32(self) -> Iterator[None]:
        """cuDNN rounds float32 convolutions to 10 bits by default, which single gradients cannot bear."""
        backend: Any = torch.backends.cudnn
        before, backend.conv.fp32_precision = backend.conv.fp32_precision, "ieee"
        try:
            yield
        finally:
            backend.conv.fp32_precision = before

    def release(self) -> None:
        """Drop the copies of weights, and the survey of layers, which refers back to this."""
        vars(self).pop("layers", None)
        self.view = None
        self._casts.clear()

    def with_weights(self, convert: Callable[[Tensor], Tensor]) -> "Subject":
        """The same model with each tensor that it uses passed through `convert`."""
        other = copy.copy(self)
        other._mends, other.view = [*self._mends, modes.Swap(convert)], None
        return other


def _close(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None:
        return a is b
    return bool((a - b).norm() <= tolerance * b.norm())
