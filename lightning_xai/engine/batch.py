"""One batch with no loader around it, as `explain`, `certify` and a saved detector are given."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_xai.core.model.isolation import isolated
from lightning_xai.core.probe import Probe
from lightning_xai.core.subject import device_of
from lightning_xai.core.task import Task
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.batches import as_inputs
from lightning_xai.detect.model import Evidence, detect
from lightning_xai.engine.settings import Settings
from lightning_xai.tasks import Classification


@contextmanager
def probe_of(
    model: nn.Module, native: Any, given: Settings | None = None, if_one_output: type[Task] = Classification
) -> Iterator[Probe]:
    """The batch as a probe, with the model isolated."""
    given, inputs = given or Settings(), as_inputs(native)
    if not len(inputs):
        raise ValueError("`inputs` is an empty batch.")
    device = device_of(model, inputs.values.device)
    with isolated(model, device):
        # Read again, so that tensors from inference mode are copied outside it.
        evidence = Evidence(as_inputs(native).to(device), if_one_output=if_one_output)
        found = detect(model, given.adapter or Adapter(), evidence, given.precision, given.chunk_size)
        yield Probe(found.subject, found.subject.modality.sample, given.seed or 0)
