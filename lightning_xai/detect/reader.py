"""The `unpack` of one pass. It keeps the first batches, by which a doubt about their parts is settled."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_xai.detect import batches
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.calls import arguments_of
from lightning_xai.detect.parts import Parts, Place, leaves

MOST_SAMPLES, MOST_BATCHES = 256, 64


class Reread(Exception):
    """The clean samples were read in a way that the model has since ruled out."""


class Reader:
    """Its first batch must be a clean one.

    Attributes:
        choices: The ways to read a clean batch. The first is in use.
        agree: Gives rank 0's value on every rank.
    """

    def __init__(self, model: nn.Module, stated: Adapter, agree: Callable[[Any], Any]) -> None:
        self.stated, self.agree = stated.unpack, agree
        self.arguments = arguments_of(model, stated.forward)
        self.choices: list[Any] = []
        self.seen: list[Any] = []
        self.settled = False
        self._marks: set[float] = set()
        self._form: dict[Place, Any] = {}

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        form = {place: _kind(leaf) for place, leaf in leaves(batch).items()}
        if not self.choices:
            self._form, known = form, getattr(self.stated, "form", None)
            # The step's reading holds only for batches of the step's form.
            holds = self.stated is not None and known in (None, frozenset(form))
            self.choices = [self.stated] if holds else list(batches.readings(batch, self.arguments))
        unpack = self.choices[0]
        if isinstance(unpack, Parts) and form.keys() != self._form.keys():
            return self._of_other_form(batch, unpack, form)
        found = unpack(batch)
        doubtful = len(self.choices) > 1 and len(self.seen) < MOST_BATCHES and len(self._marks) < MOST_SAMPLES
        if not self.settled and (doubtful or not self.seen):
            # A sample that is read again, in another batch, is no new evidence.
            values = batches.split(batch, lambda _: found)[0].values.cpu().nan_to_num()
            marks = set(values.reshape(len(values), -1).double().sum(1).tolist() if len(values) else ())
            self.seen += [batch] * bool(marks - self._marks)
            self._marks |= marks
        return found

    def settle(self, choice: Any) -> None:
        choice = self.agree(choice) if isinstance(choice, Parts) else choice
        changed, self.choices, self.settled = choice != self.choices[0], [choice], True
        if changed:
            raise Reread

    def _of_other_form(self, batch: Any, clean: Parts, form: dict[Place, Any]) -> tuple[Any, Any]:
        """A shift's loader may lack the labels, or whatever else the model does not need."""
        inputs = tuple((name, place) for name, place in clean.inputs if place in form)
        by_key = all(place and isinstance(place[0], str) for place in clean.places)
        if by_key and inputs and (clean.labels in form or clean.labels is None):
            return Parts(inputs, clean.labels)(batch)
        if by_key and inputs:
            return Parts(inputs, None)(batch)[0], batches.readings(batch)[0](batch)[1]
        needed = [batches.Argument(name, True) for name, _ in clean.inputs]
        found = batches.readings(batch, self.arguments if by_key else needed)
        found = [parts for parts in found if len(parts.inputs) == len(clean.inputs)] or found
        place = found[0].labels
        # What stands where the clean batch has a mask, a weight or a group may be one too.
        passed_over = place in self._form and place not in clean.places and form[place] == self._form[place]
        if passed_over or any(parts.labels != place for parts in found):
            return found[0](batch)[0], batches.UNCLEAR
        return found[0](batch)


def _kind(leaf: Any) -> Any:
    return (leaf.dtype, leaf.shape[1:]) if isinstance(leaf, Tensor) else type(leaf)
