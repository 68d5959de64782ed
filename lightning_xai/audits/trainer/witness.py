"""Audits call `forward` on the batch. This notices a validation step that does something else."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.model.calling import ways_to_call
from lightning_xai.engine.model.isolation import isolated

Sighting = tuple[str, Tensor]


class _Reached(Exception):
    """Ends a forward pass at its first layer."""


class Witness:
    """Notes which layers one step runs, and the mean and spread of what each is given."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        self.model = model
        inputs = Adapter().split(batch)[0]
        # Indexing copies: the step may work in place.
        self.inputs = inputs[torch.arange(len(inputs))]
        self.layers = {
            id(layer): name
            for name, layer in model.named_modules()
            if not any(True for _ in layer.children()) and any(True for _ in layer.parameters())
        }
        self.seen: list[Sighting] = []
        self.stop = self._watch(self.seen.append).remove

    def _watch(self, tell: Callable[[Sighting], None]) -> RemovableHandle:
        def hook(layer: nn.Module, args: Any) -> None:
            if id(layer) in self.layers and args and isinstance(args[0], Tensor) and not args[0].is_nested:
                moments = torch.std_mean(args[0].detach().float(), correction=0)
                tell((self.layers[id(layer)], torch.stack(moments)))

        # A global hook, since one on a layer would switch off its fused path.
        return register_module_forward_pre_hook(hook)

    def _first_of_forward(self) -> Sighting | None:
        found: list[Sighting] = []

        def tell(sighting: Sighting) -> None:
            found.append(sighting)
            raise _Reached

        with isolated(self.model, self.inputs.values.device), self._watch(tell):
            for call in ways_to_call(self.model, Adapter(), self.inputs):
                # The pass reports a model that cannot be called.
                with suppress(Exception):
                    call(self.inputs)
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
