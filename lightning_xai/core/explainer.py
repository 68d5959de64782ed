"""The base of every explainer."""

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import checks
from lightning_xai.core.digests import digest
from lightning_xai.core.inputs import widen

if TYPE_CHECKING:
    from lightning_xai.core.probe import Probe


class Explainer:
    """Write `attribute`. Explainers of one class with equal attributes share their results.

    Args:
        name: Its name in keys. By default the class's, in snake case.
    """

    spatial = False  # Whether its maps of images are (B, 1, H, W) whatever the model's layout.
    _name: str | None = None

    def __init__(self, name: str | None = None) -> None:
        self._name = None if name is None else checks.key_part("an explainer", name)

    def attribute(self, probe: "Probe", target: Tensor) -> Tensor:
        """Attributions for each sample's target: the inputs' shape, or (B, 1, H, W) for images."""
        raise NotImplementedError

    def check(self, probe: "Probe") -> None:
        """Given some clean samples, raise `NotApplicable` where the method has no meaning for the model."""

    @property
    def name(self) -> str:
        return self._name or snake_case(type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        self._name = checks.key_part("an explainer", name)

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def key(self) -> Hashable:
        return _frozen([type(self), _state(self)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Explainer) and (self.key, self.name) == (other.key, other.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        """The same in every run, and unlike for unlike settings: it decides which runs are pooled."""
        options = self.options()
        shown = [f"{name}={plain_text(value)}" for name, value in options.items()]
        hidden = {
            name: value
            for name, value in _state(self).items()
            if name not in options or not _spelt_out(value)
        }
        return f"{type(self).__name__}({', '.join(shown)}){f'#{digest(hidden)}' if hidden else ''}"

    def checked(self, probe: "Probe", target: Tensor) -> Tensor:
        """`attribute`, with autograd on and the result's shape verified."""
        with torch.enable_grad():
            maps = self.attribute(probe, target)
        shape = probe.inputs.values.shape
        if not isinstance(maps, Tensor) or not probe.modality.is_map(maps, probe.inputs):
            given = tuple(maps.shape) if isinstance(maps, Tensor) else type(maps).__name__
            raise ValueError(
                f"The explainer {self.name!r} gave {given} for inputs of shape {tuple(shape)}. It must give "
                "their shape, or (B, 1, H, W) for images."
            )
        return widen(maps.detach()).to(probe.inputs.values.device)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _state(explainer: Explainer) -> dict[str, Any]:
    return {name: value for name, value in vars(explainer).items() if name != "_name"}


def _spelt_out(value: Any) -> bool:
    """Whether `plain_text` tells this value from every other."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(_spelt_out, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str | int | float | type | Explainer | None)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.detach().cpu().double().numpy().tobytes()
    if isinstance(value, np.ndarray | set):
        return digest(value)
    if isinstance(value, Mapping):
        return tuple(
            (name, _frozen(item)) for name, item in sorted(value.items(), key=lambda item: str(item[0]))
        )
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Explainer):
        return value.key
    return value if isinstance(value, Hashable) else (id(value), digest(value))


def plain_text(value: Any) -> str:
    """Text that is the same in every run."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {plain_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, Tensor):
        return f"tensor{tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(plain_text, value))})"
    if isinstance(value, str | int | float | Explainer | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
