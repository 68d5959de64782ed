"""Audits call `forward` on the batch. This notices a validation step that does something else."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_xai.core.model.isolation import isolated
from lightning_xai.detect.batches import split
from lightning_xai.detect.calls import ways_to_call

# A layer's name, and the spread and mean of what it was given.
LayerInput = tuple[str, Tensor]


class _Reached(Exception):
    """Ends a forward pass at its first layer."""


class StepWatcher:
    """Notes which layers one step runs, and the mean and spread of what each is given."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        self.model = model
        # A copy, since the step may work in place.
        self.inputs = split(batch, None)[0].copy()
        self.layers = {
            id(layer): name
            for name, layer in model.named_modules()
            if not any(True for _ in layer.children()) and any(True for _ in layer.parameters())
        }
        self.seen: list[LayerInput] = []
        self.stop = self._watch(self.seen.append).remove

    def _watch(self, tell: Callable[[LayerInput], None]) -> RemovableHandle:
        def hook(layer: nn.Module, args: Any) -> None:
            if id(layer) in self.layers and args and isinstance(args[0], Tensor) and not args[0].is_nested:
                moments = torch.std_mean(args[0].detach().float(), correction=0)
                tell((self.layers[id(layer)], torch.stack(moments)))

        # A global hook, since one on a layer would switch off its fused path.
        return register_module_forward_pre_hook(hook)

    def _first_of_forward(self) -> LayerInput | None:
        found: list[LayerInput] = []

        def tell(seen: LayerInput) -> None:
            found.append(seen)
            raise _Reached

        with isolated(self.model, self.inputs.values.device), self._watch(tell):
            for call in ways_to_call(self.model, None, self.inputs):
                # The pass reports a model that cannot be called.
                with suppress(Exception):
                    call(self.model, self.inputs.native())
                if found:
                    return found[0]
        return None

    def notes(self) -> list[str]:
        if not self.seen or (first := self._first_of_forward()) is None:
            return []
        name, ours = first
        theirs = [moments for layer, moments in self.seen if layer == name]
        if not theirs:
            return [
                f"Your step runs `{self.seen[0][0]}`, while the audits call `forward`, which runs `{name}`. "
                "To audit the weights that the step uses, add "
                "`adapter=Adapter(forward=lambda model, inputs: ...)`."
            ]
        if all((moments - ours).norm() > 0.02 * ours.norm() for moments in theirs):
            return [
                "Your step changes the inputs in another way than `forward`, which the audits call, so their "
                "numbers are about other inputs. Repeat what the step does in "
                "`adapter=Adapter(forward=lambda model, inputs: ...)`."
            ]
        return []
