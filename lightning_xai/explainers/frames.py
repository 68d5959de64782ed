"""Where a layer's grid lies on the image, in a model that flips, turns or crops it inside `forward`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.core.layers import WHOLE, Frame
from lightning_xai.core.model import graphs

TURNS = ("Flip", "Rot90")


class Frames(TorchFunctionMode):
    """Watches one call on one `image`, and measures what each first layer is given of it."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.image = image
        # For a node of the graph: the frames that reach it. None is a frame that cannot be undone.
        self._reach: dict[Any, frozenset[Frame | None]] = {None: frozenset()}
        self.found: set[Frame | None] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = args[0] if args and isinstance(args[0], Tensor) and args[0].ndim == 4 else None
        if given is None or not isinstance(result, Tensor) or not result.grad_fn or min(given.shape[2:]) < 2:
            return result
        convolves = func is F.conv2d and len(args) > 1
        cuts_patches = func is F.unfold or (result.ndim > 4 and given.shape[1] == self.image.shape[1])
        if (convolves or cuts_patches) and given.requires_grad and not self._reached(given.grad_fn):
            for frame in _measured(given, self.image, max(args[1].shape[2:]) if convolves else 0):
                self._reach[result.grad_fn] = frozenset([frame])
                self.found.add(frame)
        return result

    def of(self, output: Tensor) -> Frame | None:
        """The frame of a layer's output, or None if no one frame describes it."""
        frames = self._reached(output.grad_fn)
        # A view that is turned back and merged with the plain one lies as that does.
        frames = frames - {None} if WHOLE in frames else frames
        return next(iter(frames), WHOLE) if len(frames) <= 1 else None

    def _reached(self, last: Any) -> frozenset[Frame | None]:
        for node in graphs.in_order(last, self._reach):
            frames = frozenset().union(*(self._reach[earlier] for earlier, _ in node.next_functions))
            self._reach[node] = frozenset([None]) if frames and node.name().startswith(TURNS) else frames
        return self._reach[last]


def _measured(given: Tensor, image: Tensor, kernel: int) -> list[Frame | None]:
    """Carries the coordinates of `given` back to the pixels and fits them. Empty if it reads no pixel."""
    size, own = torch.tensor(image.shape[2:]), torch.tensor(given.shape[2:])
    # Random signs, since a normalisation by the image's own mean would cancel equal ones.
    signs = torch.randint(2, given.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1
    signs, places = signs.to(given), WHOLE.places(given.shape[2:]).to(given)
    weights = (signs, signs * places[..., 0], signs * places[..., 1])
    found = [torch.autograd.grad(given, image, w, retain_graph=True, allow_unused=True)[0] for w in weights]
    if found[0] is None or not found[0].nan_to_num().any():
        return []
    plain, *carried = (one[0].flatten(1).cpu().double().nan_to_num(0, 0, 0) for one in found)
    mass = plain.square().sum(0)
    root = mass.sqrt()[:, None]
    # Weighted by `root`, which leaves out the pixels that are not read.
    targets = torch.stack([(plain * one).sum(0) for one in carried], 1) / root.clamp(min=1e-30)
    sources = F.pad(WHOLE.places(image.shape[2:]).flatten(0, 1), (0, 1), value=1) * root
    fit = torch.linalg.lstsq(sources, targets, driver="gelsd").solution
    error = ((sources @ fit - targets).square().sum(0) / mass.sum()).sqrt()
    cell = 2 / torch.minimum(size, own).flip(0)
    if (error > cell.clamp(min=0.05)).any():
        # Many channels are the features of layers that could not be watched.
        return [None if given.shape[1] <= max(4, image.shape[1]) else WHOLE]
    # The few pixels that a normalisation reads besides blur the fit of a flip.
    fit = fit.round() if ((fit - fit.round()).abs().sum(0) < cell / 2).all() else fit
    # Padding of less than a kernel is trimmed again by the convolution.
    slack = cell.clamp(min=0.02) + torch.where(fit.diagonal() < 1, 2 * kernel / own.flip(0), 0)
    whole = ((fit - torch.eye(3, 2)).abs().sum(0) <= slack.clamp(max=0.5)).all()
    return [WHOLE if whole else Frame(tuple(fit.round(decimals=5).add(0).flatten().tolist()))]
