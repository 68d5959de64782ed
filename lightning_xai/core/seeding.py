"""Randomness keyed by seed and sample, so that results do not depend on batches or ranks."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from lightning_xai.core.objects import reachable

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


class OwnGenerators:
    """The generators that a user's loader or function holds. Training may draw from them too."""

    def __init__(self, *roots: Any) -> None:
        kinds = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
        found = (thing for thing in reachable(*roots) if isinstance(thing, kinds))
        self.all: list[Any] = [thing for thing in found if not isinstance(thing, random.SystemRandom)]

    def seed(self, *key: int | str, device: torch.device = CPU) -> None:
        """Seed these and the global generators. Call it inside `kept`."""
        seed_globals(*key, device=device)
        for number, one in enumerate(self.all):
            seed = derive(*key, number) % 2**32
            if isinstance(one, np.random.Generator):
                one.bit_generator.state = type(one.bit_generator)(seed).state
            else:
                (one.manual_seed if isinstance(one, torch.Generator) else one.seed)(seed)

    @contextmanager
    def kept(self) -> Iterator[None]:
        with ExitStack() as stack:
            for one in self.all:
                if isinstance(one, np.random.Generator):
                    stack.callback(setattr, one.bit_generator, "state", one.bit_generator.state)
                elif isinstance(one, random.Random):
                    stack.callback(one.setstate, one.getstate())
                else:
                    stack.callback(one.set_state, one.get_state())
            yield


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
