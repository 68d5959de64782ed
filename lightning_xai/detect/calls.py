"""How the model is called."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from lightning_xai.core.checks import FORWARD_LINE, UNPACK_LINE
from lightning_xai.core.inputs import BARE, Inputs
from lightning_xai.core.model.isolation import is_out_of_memory
from lightning_xai.core.private import uncompiled
from lightning_xai.core.subject import Subject
from lightning_xai.detect.batches import LABEL_KEYS, Argument
from lightning_xai.detect.doubt import Uncallable

CALL_LINE = "`adapter=Adapter(forward=lambda model, x: model(x.reshape(...)))`"
MOST_INPUTS = 4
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


def find_call(subject: Subject, forward: str | Callable[..., Any] | None) -> Any:
    """Sets the subject's `forward` to the first way that works, and gives its output."""
    errors = []
    ways = list(_ways_to_call(subject.model, forward, subject.sample))
    for call in (way for _ in subject.batch_sizes() for way in ways):
        subject.forward = call
        try:
            return subject.run(subject.sample, subject.precision.exact)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
    shape = tuple(subject.modality.restore(subject.sample.values).shape)
    cast = subject.sample.values.is_floating_point() and not subject.modality.given.values.is_floating_point()
    raise Uncallable(
        f"Calling the model on inputs of shape {shape} failed: {errors[0]}\nIf your steps reshape or unpack "
        f"the batch first, say so with {CALL_LINE} or {UNPACK_LINE}. If it takes batches of one size "
        "only, set `chunk_size` to that size."
        + ' Integers are passed as floats; for ids, add `adapter=Adapter(modality="text")`.'
        * cast
    ) from errors[0]


def arguments_of(model: nn.Module, forward: str | Callable[..., Any] | None) -> list[Argument]:
    """Those that a batch's tensors could fill, in order."""
    found: list[Argument] = []
    for name, one in _plain_call(model, forward)[1].items():
        if one.kind is one.VAR_POSITIONAL:
            return found + [Argument(f"{name}_{n}", False) for n in range(len(found), MOST_INPUTS)]
        by_place = one.kind is one.POSITIONAL_OR_KEYWORD
        if (
            not by_place
            or (found and name in LABEL_KEYS)
            or not (one.default is one.empty or one.default is None)
        ):
            break
        found.append(Argument(name, one.default is one.empty))
    return found


def _plain_call(
    model: nn.Module, forward: str | Callable[..., Any] | None
) -> tuple[Call, Mapping[str, inspect.Parameter]]:
    """The call that passes the inputs whole, and the parameters that are left for them."""
    plain = Call(forward)
    parameters = _parameters(plain.resolved(model))
    if callable(forward) and not isinstance(forward, nn.Module):
        required = sum(p.default is p.empty for p in parameters.values())
        takes_model = required == 2 and getattr(forward, "__self__", None) is not model
        plain = Call(forward, takes_model=takes_model or list(parameters)[:1] == ["model"])
    return plain, dict(list(parameters.items())[plain.takes_model :])


def _ways_to_call(
    model: nn.Module, forward: str | Callable[..., Any] | None, sample: Inputs
) -> Iterator[Call]:
    """The plausible calls, the likeliest first."""
    if forward is None:
        _need_forward(model, sample)
    plain, parameters = _plain_call(model, forward)
    if sample.key == BARE or callable(forward):
        yield plain
    if sample.key != BARE:
        yield from _ways_with_mapping(plain, parameters, sample)
    if sample.values.ndim > 2 and not callable(forward):
        yield replace(plain, by_place=None if sample.key == BARE else (sample.key,), flat=True)


def _ways_with_mapping(
    plain: Call, parameters: Mapping[str, inspect.Parameter], sample: Inputs
) -> Iterator[Call]:
    key, *others = sample.tensors
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    whole = replace(plain, as_none=tuple(name for name in LABEL_KEYS if name in required))
    named = tuple(name for name in others if name in parameters)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    starred = [f"{name}_" for name, one in parameters.items() if one.kind is one.VAR_POSITIONAL]
    if listed := sorted(name for name in sample.tensors if str(name).startswith(tuple(starred))):
        yield replace(whole, by_place=(*(name for name in parameters if name in sample.tensors), *listed))
        return
    if key in parameters or open_ended:
        extra = [name for name in others if name in named or (open_ended and name in TOKEN_KEYS)]
        yield replace(whole, by_place=(), by_name=(key, *extra))
    unnamed_mask = "attention_mask" in others and "attention_mask" not in named
    if unnamed_mask and len(parameters) > 1:
        yield replace(whole, by_place=(key, "attention_mask"), by_name=named)
    alone = replace(whole, by_place=(key,), by_name=named)
    # Given its ids alone, a model that takes either would attend to the padding.
    yield from (whole, alone) if unnamed_mask else (alone, whole)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = uncompiled(function)
    forward = function.forward if isinstance(function, nn.Module) else function
    return {} if isinstance(forward, torch.ScriptMethod) else inspect.signature(forward).parameters


def _need_forward(model: nn.Module, sample: Inputs) -> None:
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    if (owner is nn.Module or owner.__name__ == "LightningModule") and "forward" not in vars(model):
        parts = [name for name, part in model.named_children() if list(part.parameters())] or ["net"]
        # Naming one of several would pass a backbone's features off as scores.
        line = FORWARD_LINE.replace(
            "model.net(inputs)", f"model.{parts[0]}(inputs)" if len(parts) == 1 else "..."
        )
        # By its name, a network also gets the batch's other inputs, such as an attention mask.
        line = f"`adapter=Adapter(forward={parts[0]!r})`" if len(parts) == 1 and sample.key != BARE else line
        among = f", with the call that your steps make of {', '.join(parts)}" * (len(parts) > 1)
        raise Uncallable(
            f"{type(model).__name__} has no `forward`. Say how to call it by adding {line}{among}."
        )
