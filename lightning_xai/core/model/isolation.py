"""One context in which the model can be probed and after which training goes on as if it had not been."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import nn

from lightning_xai.core.model.graphs import dropping_graphs
from lightning_xai.core.private import is_compiled
from lightning_xai.core.seeding import OwnGenerators, keeping_random_state

T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and ("can't allocate memory" in text or "out of memory" in text)
    )


def unless_it_fails(trial: Callable[[], T]) -> T | None:
    """For a trial whose failure is an answer. Running out of memory is no answer, so that is raised."""
    try:
        return trial()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


@contextmanager
def isolated(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation mode with autograd available. Random state, train flags and buffers are put back."""
    with ExitStack() as stack:
        stack.enter_context(keeping_random_state(device))
        stack.enter_context(OwnGenerators(model).kept())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_restoring(model))
        stack.enter_context(dropping_graphs(model))
        # Hooks added after compilation would never fire. Asking for the stance imports the compiler.
        if is_compiled(model):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        if device.type == "cuda" and any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        # Gradients may pass through a frozen layer that has no deterministic backward pass.
        if torch.are_deterministic_algorithms_enabled():
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise torch.OutOfMemoryError(
                "The audit ran out of memory. Lower `chunk_size`, the most inputs in one model call: try "
                "`chunk_size=8`."
            ) from error


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    flags = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    was_training = model.training
    # Dropout that alone was switched back on is meant: it is Monte Carlo dropout.
    if any(training and "Dropout" not in type(module).__name__ for module, training in flags) or was_training:
        model.eval()
    try:
        yield
    finally:
        # Some layers merge weights or fill caches in `eval`, and undo that in `train`.
        if was_training:
            model.train()
        # `train` also unfreezes a frozen BatchNorm, so each module gets its own flag back.
        for module, training in flags:
            module.training = training
        for module, name, buffer, saved in buffers:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            # Through `.data`, which a graph that is waiting for its backward pass does not notice.
            with torch.inference_mode(buffer.is_inference()):
                dense = buffer.layout == torch.strided and 0 not in buffer.stride()
                if dense and buffer.shape == saved.shape:
                    buffer.data.copy_(saved)
