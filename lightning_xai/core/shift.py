"""The base of every shift."""

from typing import TYPE_CHECKING

from lightning_xai.core.digests import digest, without_weights
from lightning_xai.core.inputs import Inputs

if TYPE_CHECKING:
    from lightning_xai.core.probe import Probe


class Shift:
    """Its kind says what may be compared, so that no meaningless number is ever logged.

    Attributes:
        paired: Whether each sample is the twin of a clean one.
        labelled: Whether the labels, if any, are the model's classes.
        novel: Whether the classes are ones that the model does not have.
        rung: The corruption and the severity, where this is a condition of a ladder.
    """

    paired = False
    labelled = True
    novel = False
    rung: tuple[str, int] | None = None

    def describe(self) -> str:
        """The same text in every run. Two shifts with other settings have other texts."""
        plain = {name: value for name, value in vars(self).items() if isinstance(value, str | int | float)}
        settings = ", ".join(f"{name}={value!r}" for name, value in plain.items())
        rest = [value for name, value in vars(self).items() if name not in (*plain, "rung")]
        return f"{type(self).__name__}({settings})" + (f" #{digest(rest, without_weights)}" if rest else "")


class Computed(Shift):
    """A shift made from the clean inputs."""

    paired = True

    def twin(self, clean: "Probe") -> Inputs:
        raise NotImplementedError
