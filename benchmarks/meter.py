"""Time, model passes and peak memory of one call. Memory on the CPU is read from Linux's /proc."""

import ctypes
import gc
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch


@dataclass
class Reading:
    result: Any
    seconds: float
    passes: int  # Inputs through the model.
    megabytes: float  # The peak above the level at the start.
    inside: float  # Seconds in the model's forward and backward passes.


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _reset_peak(cuda):
    gc.collect()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _resident("VmRSS")


def measure(work, model, split=False):
    """With `split`, a GPU is synchronised around each pass, so that `inside` is true and `seconds` is not."""
    cuda = next(model.parameters()).is_cuda
    passes, inside = 0, 0.0

    def now(wait=split):
        if cuda and wait:
            torch.cuda.synchronize()
        return time.perf_counter()

    def before(module, args, kwargs):
        nonlocal passes, inside
        passes += len(next(iter([*args, *kwargs.values()])))
        inside -= now()

    def after(*_):
        nonlocal inside
        inside += now()

    def timed_grad(*args, grad=torch.autograd.grad, **kwargs):
        nonlocal inside
        inside -= now()
        result = grad(*args, **kwargs)
        inside += now()
        return result

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(after, always_call=True))
        if split:
            stack.enter_context(mock.patch("torch.autograd.grad", timed_grad))
        level, start = _reset_peak(cuda), now(True)
        result = work()
        seconds = now(True) - start
    peak = torch.cuda.max_memory_allocated() if cuda else _resident("VmHWM")
    return Reading(result, seconds, passes, (peak - level) / 1e6, inside)


def best(work, model, seconds=3.0):
    """The quickest of as many runs as fit in `seconds`, up to five."""
    readings = [measure(work, model)]
    while len(readings) < 5 and sum(reading.seconds for reading in readings) < seconds:
        readings.append(measure(work, model))
    return min(readings, key=lambda reading: reading.seconds)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
