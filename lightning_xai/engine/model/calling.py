"""How the model is called, and where in its output the prediction lies. Both are settled once."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.engine.adapter import LABEL_KEYS, Adapter
from lightning_xai.engine.model.reading import ends_in_affine_layer
from lightning_xai.features.inputs import Inputs

Call = Callable[[Inputs], Any]
OUTPUT_KEYS = (
    "logits",
    "logit",
    "out",
    "output",
    "outputs",
    "preds",
    "pred",
    "prediction",
    "y_hat",
    "probs",
    "scores",
)
TOKEN_KEYS = ("attention_mask", "token_type_ids")
FORWARD_LINE = "`adapter=Adapter(forward=lambda model, inputs: model.net(inputs))`"


def ways_to_call(model: nn.Module, adapter: Adapter, sample: Inputs) -> Iterator[Call]:
    """The plausible calls, likeliest first."""
    function = _function(model, adapter)
    if sample.key is None or callable(adapter.forward):
        yield lambda inputs: function(inputs.native())
    if sample.key is not None:
        yield from _ways_with_mapping(function, sample)
    if sample.is_image and adapter.forward is None:
        # Steps often flatten images for a dense network.
        yield lambda inputs: function(inputs.restore(inputs.values).flatten(1))


def _ways_with_mapping(function: Callable[..., Any], sample: Inputs) -> Iterator[Call]:
    parameters = _parameters(function)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    # A `forward` that also computes the loss may insist on its labels.
    if unfilled := [
        name
        for name in LABEL_KEYS
        if name in parameters and parameters[name].default is inspect.Parameter.empty
    ]:
        function = partial(function, **dict.fromkeys(unfilled))

    def by_name(names: list[str]) -> Call:
        return lambda inputs: function(
            **{str(inputs.key): inputs.restore(inputs.values)},
            **{name: inputs.extras[name] for name in names},
        )

    named = [name for name in sample.extras if name in parameters]
    if sample.key in parameters or open_ended:
        yield by_name(
            [name for name in sample.extras if name in named or (open_ended and name in TOKEN_KEYS)]
        )
    unnamed_mask = "attention_mask" in sample.extras and "attention_mask" not in named
    if unnamed_mask and len(parameters) > 1:
        yield lambda inputs: function(inputs.values, inputs.extras["attention_mask"])

    def alone(inputs: Inputs) -> Any:
        return function(inputs.restore(inputs.values), **{name: inputs.extras[name] for name in named})

    def whole(inputs: Inputs) -> Any:
        return function(inputs.native())

    # Given its ids alone, a model that takes either would attend to the padding.
    yield from (whole, alone) if unnamed_mask else (alone, whole)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = getattr(function, "_orig_mod", function)
    forward = function.forward if isinstance(function, nn.Module) else function
    return {} if isinstance(forward, torch._C.ScriptMethod) else inspect.signature(forward).parameters


def _function(model: nn.Module, adapter: Adapter) -> Callable[..., Any]:
    if isinstance(adapter.forward, str):
        return attrgetter(adapter.forward)(model)
    if adapter.forward is not None:
        required = [p for p in _parameters(adapter.forward).values() if p.default is p.empty]
        takes_model = len(required) == 2 and not isinstance(adapter.forward, nn.Module)
        return partial(adapter.forward, model) if takes_model else partial(adapter.forward)
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    if (owner is nn.Module or owner.__name__ == "LightningModule") and "forward" not in vars(model):
        child = next(
            (name for name, part in model.named_children() if any(True for _ in part.parameters())), "net"
        )
        raise TypeError(
            f"{type(model).__name__} has no `forward`. Say how to call it by adding "
            f"{FORWARD_LINE.replace('.net(', f'.{child}(')}."
        )
    return model


def _fields(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return vars(output) if is_dataclass(output) else {None: output}


def _rows(output: Any, count: int) -> dict[Any, Tensor]:
    """The fields with one row of floats for each sample."""
    floats = {k: v for k, v in _fields(output).items() if isinstance(v, Tensor) and v.is_floating_point()}
    rows = {k: v for k, v in floats.items() if v.shape[:1] == (count,) and v[0].squeeze().ndim <= 1}
    # `squeeze` takes away the batch axis of a single sample.
    return rows or {k: v for k, v in floats.items() if count == 1 and v.ndim <= 1}


def has_choice(output: Any, count: int) -> bool:
    rows = _rows(output, count)
    return len(rows) > 1 and not rows.keys() & OUTPUT_KEYS


def output_reader(
    output: Any, count: int, widths: Collection[int]
) -> tuple[Callable[[Any], Tensor], str | None]:
    """A function that picks the prediction from outputs like this one, and a note if that was a guess."""
    rows = _rows(output, count)
    if not rows:
        shapes = [tuple(value.shape) for value in _fields(output).values() if isinstance(value, Tensor)]
        raise TypeError(
            f"The model must give one row of scores for each sample, but for {count} it gave "
            f"{shapes or type(output).__name__}. Pick them out with {FORWARD_LINE}."
        )
    width = {key: value.numel() // count for key, value in rows.items()}
    keys = [key for key in OUTPUT_KEYS if key in rows][:1]
    if not keys:
        # A confidence is also computed from the logits, but has one column and is no layer's output.
        heads = [key for key in rows if width[key] > 1 or ends_in_affine_layer(rows[key], "Sigmoid")]
        heads = heads or list(rows)
        keys = [key for key in heads if not any(_feeds(rows[key], rows[head]) for head in heads)]
        keys = [key for key in keys if width[key] in widths] or keys
    key, doubt = keys[0], None
    if len({width[other] for other in keys} - {1}) > 1:
        doubt = f"Of several outputs, `output[{key!r}]` is audited. For another, add {FORWARD_LINE}."
    return (lambda output: _fields(output)[key]), doubt


def _feeds(features: Tensor, head: Tensor) -> bool:
    """Whether `head` is computed from `features`, as in a returned `(embedding, logits)`."""
    if features.shape == head.shape or not (features.requires_grad and head.requires_grad):
        return False
    with torch.enable_grad():
        return torch.autograd.grad(head.sum(), features, retain_graph=True, allow_unused=True)[0] is not None
