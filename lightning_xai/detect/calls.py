"""How the model is called."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from lightning_xai.core.checks import FORWARD_LINE
from lightning_xai.core.inputs import BARE, Inputs
from lightning_xai.core.private import uncompiled
from lightning_xai.detect.batches import LABEL_KEYS

TOKEN_KEYS = ("attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Call:
    """An adapter's `forward` that hands the inputs to `function` in one particular way.

    Attributes:
        function: The user's own `forward`, or None for the model itself.
        by_place: The tensors that are passed by position. None passes the inputs whole.
        by_name: Those that are passed by name.
        as_none: Arguments that are given None: a `forward` that also computes the loss may insist on labels.
        flat: Whether the first tensor is flattened, as steps often do for a dense network.
    """

    function: str | Callable[..., Any] | None
    takes_model: bool = False
    by_place: tuple[str, ...] | None = None
    by_name: tuple[str, ...] = ()
    as_none: tuple[str, ...] = ()
    flat: bool = False

    def resolved(self, model: nn.Module) -> Callable[..., Any]:
        if isinstance(self.function, str):
            return attrgetter(self.function)(model)
        return model if self.function is None else self.function

    def __call__(self, model: nn.Module, inputs: Any) -> Any:
        placed = [inputs] if self.by_place is None else [inputs[name] for name in self.by_place]
        placed = [placed[0].flatten(1)] if self.flat else placed
        named = {name: inputs[name] for name in self.by_name} | dict.fromkeys(self.as_none)
        return self.resolved(model)(*[model] * self.takes_model, *placed, **named)


def ways_to_call(
    model: nn.Module, forward: str | Callable[..., Any] | None, sample: Inputs
) -> Iterator[Call]:
    """The plausible calls, the likeliest first."""
    if forward is None:
        _need_forward(model)
    plain = Call(forward)
    parameters = _parameters(plain.resolved(model))
    if callable(forward) and not isinstance(forward, nn.Module):
        plain = Call(forward, takes_model=sum(p.default is p.empty for p in parameters.values()) == 2)
        parameters = dict(list(parameters.items())[plain.takes_model :])
    if sample.key == BARE or callable(forward):
        yield plain
    if sample.key != BARE:
        yield from _ways_with_mapping(plain, parameters, sample)
    if sample.values.ndim > 2 and forward is None:
        yield replace(plain, by_place=None if sample.key == BARE else (sample.key,), flat=True)


def _ways_with_mapping(
    plain: Call, parameters: Mapping[str, inspect.Parameter], sample: Inputs
) -> Iterator[Call]:
    key, *others = sample.tensors
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    whole = replace(plain, as_none=tuple(name for name in LABEL_KEYS if name in required))
    named = tuple(name for name in others if name in parameters)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if key in parameters or open_ended:
        extra = [name for name in others if name in named or (open_ended and name in TOKEN_KEYS)]
        yield replace(whole, by_place=(), by_name=(key, *extra))
    unnamed_mask = "attention_mask" in others and "attention_mask" not in named
    if unnamed_mask and len(parameters) > 1:
        yield replace(whole, by_place=(key, "attention_mask"))
    alone = replace(whole, by_place=(key,), by_name=named)
    # Given its ids alone, a model that takes either would attend to the padding.
    yield from (whole, alone) if unnamed_mask else (alone, whole)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = uncompiled(function)
    forward = function.forward if isinstance(function, nn.Module) else function
    return {} if isinstance(forward, torch.ScriptMethod) else inspect.signature(forward).parameters


def _need_forward(model: nn.Module) -> None:
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    if (owner is nn.Module or owner.__name__ == "LightningModule") and "forward" not in vars(model):
        child = next((name for name, part in model.named_children() if list(part.parameters())), "net")
        raise TypeError(
            f"{type(model).__name__} has no `forward`. Say how to call it by adding "
            f"{FORWARD_LINE.replace('.net(', f'.{child}(')}."
        )
