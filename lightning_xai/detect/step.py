"""Audits call `forward` on a batch's usual parts. This finds the reading that a validation step bears out."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple, get_args

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_xai.core.inputs import BARE, Inputs
from lightning_xai.core.model.isolation import is_out_of_memory, isolated
from lightning_xai.core.private import plain_name
from lightning_xai.detect import batches, labels, lineage, losses, outputs
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.calls import arguments_of, find_call
from lightning_xai.detect.flow import Flow, Node, Scoring, followed
from lightning_xai.detect.lineage import Fault
from lightning_xai.detect.model import subject_on
from lightning_xai.detect.parts import Parts, leaves

MOST_NETWORKS = 8
FORWARD = "`adapter=Adapter(forward=lambda model, x: {})`"
ADVICE: dict[Fault, str] = {
    "network": "scores the output of other layers than the audits would. Make the same call, as in "
    + FORWARD.format("model.head(model(x))"),
    "inputs": "gives the model other inputs than the audits would. Repeat what it does to them, as in "
    + FORWARD.format("model((x - mean) / std)"),
    "output": "changes the model's output before it scores it. Repeat what it does, as in "
    + FORWARD.format("model(x) / temperature"),
    "labels": "scores other labels than the audits would. Repeat how it gets them, as in "
    "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[1] - 1))`",
}


class Attempt(NamedTuple):
    """One output of one way to call the model on the step's batch."""

    forward: Any
    unpack: Any
    head: Any
    flow: Flow
    node: Node
    labels: Any
    given: Inputs


def _copied(batch: Any) -> Any:
    # A container of the user's own may not be rebuilt from its items.
    with suppress(Exception):
        return apply_to_collection(batch, Tensor, lambda part: part.detach().clone(), allow_frozen=True)
    return batch


class Step:
    """Watches one validation or test step, from its construction until `stop`."""

    def __init__(self, model: nn.Module, batch: Any, device: torch.device, precision: Any) -> None:
        # A copy, since the step may work in place.
        self.model, self.batch, self.precision = model, _copied(batch), precision
        self.flow, stack = Flow(device=device), ExitStack()
        stack.enter_context(self.flow.following(model, batch))
        self.stop = stack.close

    def settle(self, stated: Adapter) -> dict[str, Any]:
        """The adapter's fields that the step settles. Raises where no reading gives the step's numbers."""
        if not stated.follow_step or self.flow.lost or not self.flow.entries:
            return {}
        with isolated(self.model, self.flow.device):
            attempts = list(self._attempts(stated, stated.forward))
            found = self._borne_out(stated, attempts)
            chosen = stated.forward is not None or stated.head is not None
            if isinstance(found, str) and found != "labels" and chosen and attempts:
                found = self._deliberate(stated, attempts)
            elif isinstance(found, str) and found != "labels" and self.flow.scorings and not chosen:
                others = (self._borne_out(stated, list(self._attempts(stated, n))) for n in self._networks())
                found = next((one for one in others if isinstance(one, dict) or one == "labels"), found)
        if isinstance(found, dict):
            return found
        if not attempts and found != "labels":
            return {}  # The pass says why the model cannot be called.
        advice = ADVICE[found]
        if found == "network" and not any(one.node.weights & self.flow.weights for one in attempts):
            for name in self._networks()[:1]:
                advice = f"runs `{name}`, and `forward` does not. Add `adapter=Adapter(forward={name!r})`"
        raise ValueError(
            f"Your validation or test step {advice}. If the audits are meant to differ from the step, give "
            "the adapter `follow_step=False`."
        )

    def _networks(self) -> list[str]:
        """The submodules that hold all the weights of something that the step scored."""
        wanted = {scoring.output.weights for scoring in self.flow.scorings} or {self.flow.weights}
        names = []
        for name, part in self.model.named_modules():
            held = sum(self.flow.bit(weight) for weight in part.parameters())
            if plain_name(name) and any(weights & held == weights for weights in wanted):
                names.append(plain_name(name))
        return list(dict.fromkeys(names))[:MOST_NETWORKS]

    def _unpacks(self, stated: Adapter, forward: Any) -> list[Any]:
        """The usual inputs first, and then those that reached the scored outputs."""
        if stated.unpack is not None:
            return [stated.unpack]
        arguments = arguments_of(self.model, forward)
        found = batches.readings(self.batch, arguments)
        for used in dict.fromkeys(scoring.output.parts for scoring in self.flow.scorings):
            places = [place for place in leaves(self.batch) if place in used]
            names = [BARE] if len(places) == 1 else [argument.name for argument in arguments]
            if 0 < len(places) <= min(len(names), 3):
                found += [Parts(tuple(zip(names, one, strict=False)), None) for one in permutations(places)]
        # Labels are settled afterwards, by what the step scored.
        return list(dict.fromkeys(replace(parts, labels=None) for parts in found))

    def _attempts(self, stated: Adapter, forward: Any) -> Iterator[Attempt]:
        for unpack in self._unpacks(stated, forward):
            flow = Flow(self.flow.bits, self.flow.device)
            try:
                inputs, found = batches.split(_copied(self.batch), unpack)
                subject = subject_on(self.model, stated, inputs, self.precision)
                find_call(subject, forward)
                whole = followed(subject, subject.modality.sample, subject.precision, flow)
                heads = outputs.candidates(whole, len(inputs), outputs.axes_of(stated), stated.head)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                continue
            for head, tensor in heads.items():
                node = flow.nodes.get(tensor, Node())
                yield Attempt(forward, unpack, head, flow, node, found, inputs)

    def _borne_out(self, stated: Adapter, attempts: list[Attempt]) -> dict[str, Any] | Fault:
        step, faults = self.flow, list[Fault](["network"])
        matches: list[tuple[Attempt, Scoring | None]] = []
        for one in attempts:
            if one.flow.lost or not one.node.entries:
                return {}
            for scoring in step.scorings:
                links = lineage.has_classes(scoring.labels)
                fault = lineage.fault_of(one.flow, one.node, step, scoring.output, links)
                faults += [fault] if fault else []
                matches += [] if fault else [(one, scoring)]
            if not step.scorings:
                fault = self._unscored_fault(one)
                faults += [fault] if fault else []
                matches += [] if fault else [(one, None)]
        if not matches:
            return max(faults, key=get_args(Fault).index)
        first = matches[0][0]
        matches = [match for match in matches if match[0].unpack is first.unpack]
        fields = self._fields(stated, matches)
        if isinstance(fields, dict) and step.scorings:
            heads = [one for one, _ in matches if one.head == fields.get("head", one.head)]
            one, unpack = heads[0], fields.get("unpack", stated.unpack)
            own = [scoring for other, scoring in matches if other is one and scoring]
            fields |= losses.meaning(stated, one.node, own, len(one.given))
            losses.check_all_count(batches.split(_copied(self.batch), unpack)[1], step)
        return fields

    def _unscored_fault(self, one: Attempt) -> Fault | None:
        """A step may only keep its outputs for later. Features that it keeps say nothing about ours."""
        step, ours = self.flow, one.node
        rows = (
            node
            for node in step.kept
            if node.entries and node.value is not None and node.value.numel() >= len(one.given)
        )
        kept = [
            node
            for node in rows
            if node.weights & ~ours.weights
            or (node.weights == ours.weights and lineage.has_shape_of(node, ours))
        ]
        if kept:
            faults = [lineage.fault_of(one.flow, ours, step, node, True) for node in kept]
            return faults[0] if all(faults) else None
        if not ours.weights & step.weights:
            return "network"
        return None if lineage.same_inputs(one.flow.entries_of(ours), step.entries, step) else "inputs"

    def _deliberate(self, stated: Adapter, attempts: list[Attempt]) -> dict[str, Any] | Fault:
        """The user chose what to audit. That must still not leave out what the step does around the model."""
        omitted = [self._omitted(one) for one in attempts]
        if all(omitted):
            # What `forward` itself does is a part of the model, which the user has chosen to go around.
            own = replace(stated, forward=None, head=None)
            if self._borne_out(own, list(self._attempts(own, None))) in ("network", "inputs", "output"):
                return omitted[0] or "inputs"
        one = attempts[omitted.index(None) if None in omitted else 0]
        alike = [scoring for scoring in self.flow.scorings if lineage.has_shape_of(scoring.output, one.node)]
        if (
            stated.unpack is not None
            or not alike
            or sum(other.unpack is one.unpack for other in attempts) > 1
        ):
            return {}
        return self._fields(stated, [(one, scoring) for scoring in alike])

    def _omitted(self, one: Attempt) -> Fault | None:
        step, raw = self.flow, list(one.given.tensors.values())
        ours, theirs = (
            one.flow.entries_of(one.node),
            sorted(step.entries, key=lambda entry: not entry.of_batch),
        )
        if not lineage.same_inputs(ours, theirs, step):
            # Another network may want inputs that are prepared in another way.
            own_way = not lineage.is_unchanged(raw, ours) and not one.node.weights & step.weights
            return None if own_way or lineage.is_unchanged(raw, theirs) else "inputs"
        scored = [
            one.node.tail < s.output.tail for s in step.scorings if s.output.weights == one.node.weights
        ]
        return "output" if scored and all(scored) else None

    def _fields(self, stated: Adapter, matches: list[tuple[Attempt, Any]]) -> dict[str, Any] | Fault:
        one, fields = matches[0][0], dict[str, Any]()
        if one.forward is not stated.forward:
            fields["forward"] = one.forward
        if matches[0][1] is not None and stated.unpack is None:
            places = [(match, lineage.place_of(match[1].labels)) for match in matches]
            placed = [(match, place) for match, place in places if place is not None]
            if not placed:
                return "labels"
            # A step with several tasks is audited on the one whose labels are the usual ones, or come first.
            order = [parts.labels for parts in batches.readings(self.batch)] + list(leaves(self.batch))
            place = min((place for _, place in placed), key=order.index)
            matches = [match for match, at in placed if at == place]
            inputs = tuple(named for named in one.unpack.inputs if named[1] != place)
            fields["unpack"] = Parts(inputs, place, frozenset(leaves(self.batch)))
        elif matches[0][1] is not None and isinstance(one.labels, Tensor):
            if one.node.value is not None:
                labels.check_not_a_column(self.batch, one.labels, one.node.value.numel() // len(one.given))
            if not (matches := [m for m in matches if lineage.same_labels(one.labels, m[1].labels)]):
                return "labels"
        elif stated.unpack is None:
            first, *others = batches.readings(self.batch)
            if first.labels and not others and lineage.is_kept_changed(first.labels, self.flow.kept):
                return "labels"
        # A loss may also cover an auxiliary head. The one whose predictions are counted is the main one.
        counted = [match for match in matches if match[1] and lineage.is_prediction(match[1].output)]
        heads = outputs.by_name(list(dict.fromkeys(match[0].head for match in counted or matches)))
        if len(heads) == 1 and stated.head is None and heads[0] is not None:
            fields["head"] = heads[0]
        return fields
