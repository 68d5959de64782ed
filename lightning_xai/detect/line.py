"""A filled-in adapter as the line of Python that would state it."""

import ast
import inspect
from contextlib import suppress
from dataclasses import fields
from typing import Any

from torch import nn

from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.calls import Call
from lightning_xai.detect.parts import Parts

# More names than this are found again as they were found, and would bury the rest of the line.
MOST_NAMES = 20


def line_of(model: nn.Module, filled: Adapter, stated: Adapter) -> str:
    """The user's own functions and classes appear by name, or as their lambda."""
    written = {}
    for field in fields(filled):
        value, own = getattr(filled, field.name), getattr(stated, field.name) is not None
        if field.name.endswith("_names") and value and not own:
            numbered = all(name.removeprefix("column ") == str(at) for at, name in enumerate(value))
            value = None if numbered or len(value) > MOST_NAMES else value
        if field.name == "tokenizer":
            written[field.name] = "tokenizer" * own
        elif field.name == "channels" and filled.modality in ("table", "text") and value == "first":
            continue
        elif isinstance(value, Call):
            written[field.name] = _call(model, value)
        elif value is not field.default and value is not None:
            written[field.name] = _source(model, value)
    return f"Adapter({', '.join(f'{name}={text}' for name, text in written.items() if text)})"


def _call(model: nn.Module, call: Call) -> str:
    if callable(call.function) or call == Call(call.function):
        return "" if call.function is None else _source(model, call.function)
    placed = ["inputs"] if call.by_place is None else [f"inputs[{name!r}]" for name in call.by_place]
    placed = [f"{placed[0]}.flatten(1)"] if call.flat else placed
    named = [f"{name}=inputs[{name!r}]" for name in call.by_name] + [f"{name}=None" for name in call.as_none]
    steps = call.function.split(".") if call.function else []
    path = "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in steps)
    return f"lambda model, inputs: model{path}({', '.join(placed + named)})"


def _source(model: nn.Module, value: Any) -> str:
    if isinstance(value, Parts) or not callable(value):
        return repr(value)
    for name, part in model.named_modules():
        if name and part is value:
            return repr(name)
        if part is getattr(value, "__self__", None):
            return repr(f"{name}.{value.__name__}".lstrip("."))
    name = getattr(value, "__name__", "...")
    if name != "<lambda>":
        return name
    code = value.__code__
    # Only where its text can be found, and told from that of other lambdas on its line.
    with suppress(OSError, SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(inspect.findsource(value)[0])))
        [text] = {
            ast.unparse(node)
            for node in nodes
            if isinstance(node, ast.Lambda)
            and node.lineno == code.co_firstlineno
            and tuple(argument.arg for argument in node.args.args) == code.co_varnames[: code.co_argcount]
        }
        return text
    return "..."
