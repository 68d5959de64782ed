"""One call of the model: in the form that it takes, at a precision, on tokens or on their embeddings."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.checks import NotApplicable
from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.model import calling, modes
from lightning_xai.engine.model.frozen import KeepGraph, NoticeCuts
from lightning_xai.engine.model.isolation import is_out_of_memory
from lightning_xai.engine.model.precision import Precision
from lightning_xai.features.base import widen
from lightning_xai.features.inputs import Inputs


def default_chunk(inputs: Inputs, device: torch.device) -> int:
    """Enough inputs to keep the device busy, and few enough for their gradients to fit in it."""
    size, cpu = inputs.values[0].numel(), device.type == "cpu"
    if inputs.is_text:
        return 32 if cpu else 64
    if inputs.is_image:
        return min(max(2**20 // size, 2), 64) if cpu else min(max(2**22 // size, 2), 512)
    return min(max(2**16 // size, 32), 4096)


class Invoker:
    """Settles on a few samples how the model is called and which of its outputs is the prediction."""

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
        finite = sample.values.reshape(len(sample), -1).isfinite().all(1)
        self.sample = (sample[finite] if finite.any() else sample)[: min(4, self.chunk_size)]
        self._casts: dict[torch.dtype, modes.Swap] = {}
        self._mends: list[AbstractContextManager[Any]] = []
        self._thawed = False
        self._cuts = NoticeCuts()
        self._keep_graph: KeepGraph | None = None
        self._find_call(adapter, widths)

    def _find_call(self, adapter: Adapter, widths: Collection[int]) -> None:
        errors = []
        for call in calling.ways_to_call(self.model, adapter, self.sample):
            self._call = call
            try:
                with torch.enable_grad():
                    output = self._invoke(self.sample, self.precision.exact, self._cuts)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
                continue
            if calling.has_choice(output, len(self.sample)) and self.sample.values.is_floating_point():
                # Which output feeds which shows in the graph, and a frozen model builds none by itself.
                traced = self.sample.with_values(self.sample.values.detach().requires_grad_())
                with torch.enable_grad(), suppress(RuntimeError):
                    output = self._invoke(traced, self.precision.exact, KeepGraph(self.model, through=None))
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

    def chunks(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_size) for start in range(0, count, self.chunk_size))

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
            ids = self.sample.values
            if args and args[0].shape == ids.shape and bool((args[0] == ids).all()):
                found.append(module)

        with ExitStack() as stack, torch.no_grad():
            for module in self.model.modules():
                if isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_pre_hook(watch))
            self._outputs(self.sample, self.precision, None)
        if not found:
            raise NotApplicable(
                "Gradients on tokens need an `nn.Embedding` that takes the ids. Use `lime` instead."
            )
        return found[0]
