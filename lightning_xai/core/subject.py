"""The model under audit, as audits call it."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core import habits
from lightning_xai.core.checks import UNPACK_LINE, NotApplicable
from lightning_xai.core.coverage import Coverage, WaysOut, mixed
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.modality import Modality
from lightning_xai.core.model import frozen, modes, rows, view
from lightning_xai.core.model.isolation import is_out_of_memory
from lightning_xai.core.model.precision import Precision, without_tf32
from lightning_xai.core.model.view import FasterView, OtherPath, Survey
from lightning_xai.core.private import tree_map_only
from lightning_xai.core.seeding import OwnGenerators, keeping_random_state
from lightning_xai.core.task import Task

Mode = AbstractContextManager[Any]
# An input with one of these in its name only describes another.
COMPANIONS = ("mask", "length", "token_type", "position")


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


class Subject:
    """Calls the model in chunks and at the chosen precision. Use it only inside `isolated`.

    `detect` makes it, and sets `forward`, `head` and `task` as it settles them. Then it calls `settle`.

    Attributes:
        sample: A few finite clean samples, on which all trials are made.
        forward: `forward(model, inputs)` is the model's whole output.
        head: Picks the audited tensor from that output.
        memo: What explainers have found out about the model.
        notes: What the report should say of the model. Explainers may add to them when they are checked.
        generators: Of a model that is random in evaluation, those of its own. Otherwise None.
        loader_size: The loader's batch size, where that is known.
        least: The fewest rows that the model takes. Smaller batches are filled up with copies.
    """

    forward: Callable[[nn.Module, Any], Any]
    head: Callable[[Any], Tensor]
    task: Task
    loader_size: int | None = None

    def __init__(
        self, model: nn.Module, modality: Modality, precision: Any, chunk_size: int | None, fast: bool
    ) -> None:
        sample = modality.sample
        self.model, self.modality, self.device, self._fast = model, modality, sample.values.device, fast
        floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self._stored = next(floats, widen(sample.values).dtype)
        self.precision = Precision(precision) if precision else Precision.of(self._stored)
        self.chunk_size = chunk_size or modality.chunk_size(self.device)
        finite = sample.values.reshape(len(sample), -1).isfinite().all(1)
        self.sample = (sample[finite] if finite.any() else sample)[: min(4, self.chunk_size)]
        self.memo: dict[Hashable, Any] = {}
        self.notes: list[str] = []
        self.least, self._stated_size = 1, chunk_size
        self.generators: OwnGenerators | None = None
        self._casts: dict[torch.dtype, modes.Swap] = {}
        # The modes that this model has been found to need in every call, by name.
        self._needed: dict[str, Mode] = {}
        # Whether the model freezes a part of itself, so that plain autograd would miss it.
        self._frozen = False
        self._ways_out = WaysOut(scalars=not modality.grid)

    @property
    def random(self) -> bool:
        return self.generators is not None

    def batch_sizes(self) -> Iterator[None]:
        """Until the model has been called once: steps through the sizes of batch that it may insist on."""
        sample, chunk_size = self.sample, self.chunk_size
        yield
        if len(sample) == 1:
            self.least = 2
            yield
        sizes = self.loader_size, self._stated_size, len(self.modality.given), 1
        for size in dict.fromkeys(filter(None, sizes)):
            self.sample, self.least, self.chunk_size = sample[:size], size, size
            yield
        self.sample, self.least, self.chunk_size = sample, 1, chunk_size

    def settle(self) -> None:
        """Check that each sample gets an answer of its own, and let the modality look at the model."""
        with self.without_tf32():
            habits.settle(self)
        self.modality.settle(self)

    def chunks(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_size) for start in range(0, count, self.chunk_size))

    def call(self, inputs: Inputs, *, exact: bool = False, plain: bool = False) -> Tensor:
        """One call's outputs, in at least float32.

        Args:
            exact: Compute in at least float32 too, whatever the audit's precision.
            plain: Run the model's own operations, and not the faster view.
        """
        precision = self.precision.exact if exact else self.precision
        if not plain and self.view is not None:
            with suppress(OtherPath):
                return self._outputs(inputs, precision, self.view.at(precision.compute))
            self.view = None
        return self._outputs(inputs, precision)

    @torch.no_grad()
    def outputs(self, inputs: Inputs, *, exact: bool = False) -> Tensor:
        return torch.cat([self.call(inputs[part], exact=exact) for part in self.chunks(len(inputs))])

    @torch.no_grad()
    def answers(self, inputs: Inputs) -> Tensor:
        """For trials on a few samples: the outputs of the model's own operations, in at least float32."""
        return self._outputs(inputs, self.precision.exact)

    def opened(self, inputs: Inputs) -> Tensor:
        """One sample's outputs, with gradients let through every cut."""
        cuts = frozen.OpenCuts(self.model)
        outputs = cuts.reattached(self.head(self._run(inputs, self.precision.exact, cuts)))
        return outputs.reshape(self.least, -1)[:1]

    def leaf(self, inputs: Inputs) -> Tensor:
        """What gradients are taken at: the inputs, or the tokens' embeddings."""
        return self.modality.leaf(self, inputs)

    def _outputs(self, inputs: Inputs, precision: Precision, *more: Mode) -> Tensor:
        count = len(inputs)
        if (self.random or self.least > 2) and count > self.chunk_size:
            return torch.cat([self._outputs(inputs[part], precision, *more) for part in self.chunks(count)])
        if self._frozen and torch.is_grad_enabled():
            cuts = frozen.OpenCuts(self.model)
            outputs = cuts.reattached(self.head(self._run(inputs, precision, *more, cuts)))
            # A copy, so that a cut at the very end has an edge that can be closed.
            cuts.keep_branches_only(outputs := widen(outputs).clone())
        else:
            outputs = widen(self.head(self._run(inputs, precision, *more)))
        outputs = outputs.reshape(max(count, self.least), -1) if self.task.axes == 1 else outputs
        return outputs[:count] if count < self.least else outputs

    def run(self, inputs: Inputs, precision: Precision, *more: Mode) -> Any:
        """The model's whole output, as it gives it."""
        output, count = self._run(inputs, precision, *more), len(inputs)
        if count >= self.least:
            return output
        return tree_map_only(Tensor, lambda t: t[:count] if t.shape[:1] == (self.least,) else t, output)

    def _run(self, asked: Inputs, precision: Precision, *more: Mode) -> Any:
        count = len(asked)
        inputs = asked if count >= self.least else asked[torch.arange(self.least) % count]
        dtype = precision.storage
        # The explained tensor is copied, since a model may work in place on it.
        floats = {name: tensor for name, tensor in inputs.tensors.items() if tensor.is_floating_point()}
        floats = {name: tensor.to(dtype, copy=name == inputs.key) for name, tensor in floats.items()}
        inputs, active = inputs.with_tensors(floats), [*self._needed.values(), *more]
        if inputs.embedded:
            # Its entries are followed by their place in memory.
            inputs = inputs.with_values(inputs.values.clone(memory_format=torch.contiguous_format))
        native = self.modality.native(inputs)
        if dtype != self._stored:
            active.insert(0, self._casts.setdefault(dtype, modes.cast(self._stored, dtype)))
        try:
            with ExitStack() as stack:
                if self.generators is not None:
                    stack.enter_context(self.generators.kept())
                    stack.enter_context(keeping_random_state(self.device))
                    draw = 0 if inputs.draws is None else int(inputs.draws[0])
                    self.generators.seed("model", draw, device=self.device)
                stack.enter_context(rows.filled(count, len(inputs)))
                stack.enter_context(precision.active(self.device))
                for mode in active:
                    stack.enter_context(mode)
                for replacing, vectors in inputs.embedded.items():
                    stack.enter_context(replacing(inputs.values, vectors))
                return self.forward(self.model, native)
        except RuntimeError as error:
            if "inference tensor" not in str(error).lower() or "thaw" in self._needed:
                raise
        self._needed["thaw"] = modes.thaw()
        return self._run(asked, precision, *more)

    def need_response(self) -> None:
        """Refuse to explain an input that the model ignores, and say which others the maps leave out."""
        if (key := self.sample.key) not in self._responds_to and self._responds_to:
            raise NotApplicable(
                f"The model responds to {self._responds_to} and not to {key!r}, which would be explained. "
                f"Give only the inputs that it reads: to `explain` directly, and to audits with "
                f"{UNPACK_LINE}. If its `forward` insists on the others, fill them in with the "
                "adapter's `forward`."
            )
        others = [name for name in self._responds_to if name != key]
        note = f"The maps are of the input {key!r} alone. The model also reads {others}, which stay as given."
        if others and note not in self.notes:
            self.notes.append(note)

    @cached_property
    def _responds_to(self) -> list[str]:
        """Of several inputs, those that move the output or cannot be tried. Masks and lengths are none."""
        tensors, key = self.sample.tensors, self.sample.key
        names = [name for name, own in tensors.items() if own.is_floating_point() or own.ndim > 1]
        names = [name for name in names if name == key or not any(part in name for part in COMPANIONS)]
        if len(names) < 2:
            return []
        whole = self.answers(self.sample)

        def moves(name: str) -> bool:
            if torch.equal(other := tensors[name].roll(1, 0), tensors[name]):
                return name == key
            with suppress(RuntimeError, ValueError, IndexError):
                found = self.answers(self.sample.with_tensors({name: other}))
                return not torch.allclose(found, whole, rtol=0, atol=0, equal_nan=True)
            return True

        return list(filter(moves, names))

    def need_gradients(self) -> None:
        """Refuse a model whose gradients would miss a part of its response, or all of it."""
        self.need_response()
        self.modality.check_leaf(self)
        if self._trial[1] is None:
            why = "The model's output has no gradient with respect to its input."
            raise NotApplicable(f"{why} {self.modality.without_gradients}")
        if self._missed:
            raise NotApplicable(
                "A part of the model's response has no gradient, so this map would leave it out. The model "
                f"uses {', '.join(f'`{name}`' for name in sorted(self._ways_out.names))} on its floats. "
                f"{self.modality.without_gradients}"
            )

    @cached_property
    def _missed(self) -> bool:
        if not self._ways_out.names or (gradient := self._trial[1]) is None:
            return False
        try:
            with self.without_tf32():
                return Coverage(self).misses(self._ways_out.names, gradient)
        except (RuntimeError, ValueError, LookupError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            # A model that fails between two of its inputs takes them as codes.
            return True

    def _differentiate(self, *more: Mode) -> tuple[Tensor, Tensor | None]:
        """One sample's outputs, and the gradient of a mixture of them if there is one."""
        one, exact = self.sample[:1], self.precision.exact
        try:
            leaf = self.leaf(one).detach().requires_grad_()
            with torch.enable_grad(), self.without_tf32():
                outputs = self._outputs(self.modality.with_leaf(one, leaf), exact, *more)
                if outputs.requires_grad:
                    return outputs.detach(), torch.autograd.grad(mixed(outputs), leaf, allow_unused=True)[0]
                return outputs, None
        except (NotApplicable, RuntimeError) as error:
            if "modified by an inplace operation" in str(error) and "copies" not in self._needed:
                self._needed["copies"] = modes.save_copies()
                return self._differentiate(*more)
            if isinstance(error, RuntimeError) and not frozen.blocks_gradients(error):
                raise
        with torch.no_grad():
            return self._outputs(one, exact, *more), None

    @cached_property
    def _trial(self) -> tuple[Tensor, Tensor | None, Survey]:
        """`_differentiate`, through the model's frozen branches if it has any."""
        found = self._differentiate(survey := Survey(), notice := frozen.NoticeCuts(), self._ways_out)
        if notice.found:
            self._frozen = True
            opened = self._differentiate(opened_survey := Survey())
            # Many cuts only serve logging, and plain autograd is faster.
            self._frozen = not _close(opened[1], found[1], 0)
            found, survey = (opened, opened_survey) if self._frozen else (found, survey)
        return *found, survey

    @property
    def kinked(self) -> bool:
        """Whether the gradient jumps, as it does under ReLU and max-pooling."""
        return self._trial[2].kinked

    @cached_property
    def view(self) -> FasterView | None:
        """The fastest view that gives the model's own outputs and gradients, if one pays."""
        if not self._fast or not view.pays(self.model):
            return None
        outputs, gradient, survey = self._trial
        for channels_last in (True, False):
            faster = FasterView(survey.folds(), channels_last)
            # A model that calls `.view`, or recomputes in its backward pass, may refuse it.
            with suppress(RuntimeError, OtherPath):
                seen, seen_gradient = self._differentiate(faster.at(self.precision.exact.compute))
                # Rounding tips a few ReLUs, so gradients agree less closely than outputs.
                same = _close(self.task.filled(seen), self.task.filled(outputs), 1e-4)
                if same and _close(seen_gradient, gradient, 0.02):
                    return faster
        return None

    def without_tf32(self) -> Mode:
        return without_tf32(self.device)

    def release(self) -> None:
        """Drop the copies of weights now. In a reference cycle they would wait for a full collection."""
        self.view = self.modality.clean = None
        self.memo.clear()
        self._casts.clear()

    def with_weights(self, convert: Callable[[Tensor], Tensor]) -> "Subject":
        """The same model with each tensor that it uses passed through `convert`."""
        other = copy.copy(self)
        other._needed, other.view = {**self._needed, "weights": modes.Swap(convert)}, None
        return other


def _close(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None:
        return a is b
    return bool((a - b).norm() <= tolerance * b.norm())
