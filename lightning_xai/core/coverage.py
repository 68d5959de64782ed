"""Whether gradients cover what the model responds to.

Along a path between two samples, the gradient's integral is the change in the output, unless a part of the
response goes where autograd cannot follow. That is measured only for a model that has such a way out.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.model import graphs

if TYPE_CHECKING:
    from lightning_xai.core.subject import Subject

EXITS = set("numpy array tolist item".split())
STEPS = set("round floor ceil trunc sign sgn heaviside bucketize searchsorted gt ge lt le floordiv".split())
STEPS |= {"floor_divide", "greater", "less"}
CASTS = set("long int short byte char bool to type type_as".split())
# These mostly make masks and routes, so only a feature that has no other path counts.
TESTS = set("eq ne isin argmax argmin argsort".split())
PATH_STEPS = (8, 32, 128)
# The share of the response that may go unexplained.
TOLERATED = 0.05
# Inputs with more numbers than this get a shorter path, which is less rough.
FEW = 256
# Up to this many columns are also tried one by one.
MOST_COLUMNS = 64


def mixed(outputs: Tensor) -> Tensor:
    """One number for each sample that depends on all of its outputs, also where they sum to 1."""
    rows = outputs.flatten(1).nan_to_num(0, 0, 0)
    # A masked class would drown the others in rounding.
    return rows.where(rows > -1e8, 0) @ torch.arange(rows.shape[1]).cos().to(rows)


def _name(func: Any) -> str:
    return "item" if func is Tensor.__float__ else getattr(func, "__name__", "").strip("_")


def _on_floats(args: Any) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and args[0].is_floating_point()


class WaysOut(TorchFunctionMode):
    """Notes the operations of one call that take floats and pass no gradient.

    Args:
        scalars: Whether a test of a single number counts. On images it is a check of their range.
    """

    def __init__(self, scalars: bool) -> None:
        super().__init__()
        self.scalars = scalars
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), _name(func)
        cast = name in CASTS and isinstance(result, Tensor) and not result.is_floating_point()
        steps = cast or name in STEPS or name in TESTS
        if _on_floats(args) and (name in EXITS or (steps and (self.scalars or args[0].ndim))):
            self.names.add(name)
        return result


class _Replay(TorchFunctionMode):
    """Keeps what leaves torch in one call, and once `again` is set hands out the same in the next."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Tensor] = []
        self.again = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name(func) in EXITS and _on_floats(args):
            if not self.again:
                self.kept.append(args[0].detach().clone())
            elif self.kept and (earlier := self.kept.pop(0)).shape == args[0].shape:
                args = (earlier, *args[1:])
        return func(*args, **(kwargs or {}))


class Coverage:
    """Paths from each of the subject's samples towards another."""

    def __init__(self, subject: "Subject") -> None:
        self.subject, self.inputs = subject, subject.sample
        self.start = start = subject.leaf(self.inputs).detach()
        self.end = start.roll(1, 0) if len(start) > 1 else torch.zeros_like(start)
        self.far = self.end - start
        self.near = self.far if start[0].numel() <= FEW else self.far / 4
        self.columns: list[Tensor] = []
        modality, shape = subject.modality, self.inputs.values.shape[1:]
        if modality.shares_positions and not modality.grid:
            if len(modality.sample) > 1:
                # To each column's further extreme among more samples, so that a rare flag moves too.
                low, high = subject.leaf(modality.sample[:64]).nan_to_num(0, 0, 0).aminmax(dim=0)
                self.far = torch.where(high - start > start - low, high, low) - start
            if (count := shape.numel()) <= MOST_COLUMNS:
                masks = torch.eye(count).to(start).view(count, *shape, *[1] * (start.ndim - 1 - len(shape)))
                self.columns = [self.far * mask for mask in masks]
        # Whether a gradient was anywhere other than zero, for each number of one sample.
        self.live = torch.zeros_like(start[0], dtype=torch.bool)

    def misses(self, ways: set[str], gradient: Tensor) -> bool:
        """Whether a part of the response has no gradient. `ways` are the model's `WaysOut`."""
        # What leaves torch is mostly just logged.
        if not (ways := ways - EXITS if ways & EXITS and not self._leaves_torch() else ways):
            return False
        # An estimator's gradient is not meant to match its steps, nor is that of a routed model.
        if ways <= TESTS or self._has_estimator(gradient):
            if ways & EXITS and not self._accounts_for(self.near, TOLERATED):
                return True
            self._slopes(self.near, PATH_STEPS[0])
        elif not self._accounts_for(self.near, TOLERATED) or not all(
            self._accounts_for(column, 2 * TOLERATED) for column in self.columns
        ):
            return True
        # What is missed whole must be found however small its share.
        dead = self.far * ~self.live
        return bool(dead.any()) and not self._accounts_for(dead, 0.5)

    def _at(self, points: Tensor, rows: Any = slice(None)) -> Inputs:
        return self.subject.modality.with_leaf(self.inputs[rows], points)

    def _response(self, points: Tensor) -> Tensor:
        return mixed(self.subject.answers(self._at(points)))

    def _accounts_for(self, span: Tensor, tolerated: float) -> bool:
        before, after = self._response(self.start), self._response(self.start + span)
        allowed = tolerated * (after - before).norm() + 1e-5 * before.norm()
        for steps in PATH_STEPS:
            slopes = self._slopes(span, steps)
            if (gap := (slopes.mean(1) - (after - before)).norm()) <= allowed:
                return True
        # A rough path, such as a deep network of ReLUs gives, leaves this much error in the integral.
        return bool(gap <= allowed + 3 * slopes.diff().norm() / (2**0.5 * steps))

    def _slopes(self, span: Tensor, steps: int) -> Tensor:
        """(B, steps): the gradient along each path, at its midpoints."""
        slopes, points = [], torch.arange(len(span) * steps, device=span.device)
        for chunk in self.subject.chunks(len(points)):
            rows, along = points[chunk] // steps, (points[chunk] % steps + 0.5) / steps
            at = self.start[rows] + along.view(-1, *[1] * (span.ndim - 1)) * span[rows]
            with torch.enable_grad():
                outputs = self.subject.call(self._at(at.requires_grad_(), rows), exact=True, plain=True)
                gradient = torch.autograd.grad(mixed(outputs).sum(), at)[0].nan_to_num(0, 0, 0)
            self.live |= gradient.ne(0).any(0)
            slopes.append((gradient * span[rows]).reshape(len(rows), -1).sum(1))
        return torch.cat(slopes).view(-1, steps)

    def _has_estimator(self, gradient: Tensor) -> bool:
        """Whether the model defines a backward pass of its own, or has a cut that is best left closed."""
        point = self.start[:1].clone().requires_grad_()
        with graphs.dropping_graphs(self.subject.model), torch.enable_grad():
            outputs = self.subject.opened(self._at(point, slice(1)))
            nodes = graphs.in_order(outputs.grad_fn)
            if any(isinstance(node, BackwardCFunction) or "FakeQuant" in node.name() for node in nodes):
                return True
            try:
                (opened,) = torch.autograd.grad(mixed(outputs), point)
            except RuntimeError:
                return True
        return bool((opened - gradient).norm() > 1e-4 * gradient.norm())

    def _leaves_torch(self) -> bool:
        with _Replay() as replay:
            before = self._response(self.start)
            replay.again = True
            held = self._response(self.end)
        after = self._response(self.end)
        return bool((held - after).norm() > 1e-4 * (after - before).norm() + 1e-6 * after.norm())
