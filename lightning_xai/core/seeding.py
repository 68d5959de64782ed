"""Randomness keyed by seed and sample, so that results do not depend on batches or ranks."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*key: int | str) -> int:
    """A 63-bit seed for this key. Python's own `hash` differs between processes."""
    digest = hashlib.blake2b("\0".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*key))


def seed_globals(*key: int | str, device: torch.device = CPU) -> None:
    """Seed the generators that other people's code draws from. Call it inside `keeping_random_state`."""
    seed = derive(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


def random_state(device: torch.device = CPU) -> tuple[object, ...]:
    """A value that changes whenever something draws from a global generator."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return random.getstate(), np.random.get_state()[2:], *(state.numpy().tobytes() for state in states)  # type: ignore[index]


@contextmanager
def keeping_random_state(device: torch.device = CPU) -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    accelerator = backend and backend.get_rng_state(device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if backend:
            backend.set_rng_state(accelerator, device)
