"""The base of every shift."""

from typing import TYPE_CHECKING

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


class Computed(Shift):
    """A shift made from the clean inputs."""

    paired = True

    def twin(self, clean: "Probe") -> Inputs:
        raise NotImplementedError
