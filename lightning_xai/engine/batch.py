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
    model: nn.Module, native: Any, if_one_output: type[Task] = Classification, **settings: Any
) -> Iterator[Probe]:
    """The batch as a probe, with the model isolated. `settings` are some of an audit's common ones."""
    given, inputs = Settings(**settings), as_inputs(native)
    if not len(inputs):
        raise ValueError("`inputs` is an empty batch.")
    device, precision = device_of(model, inputs.values.device), given.precision and str(given.precision)
    with isolated(model, device):
        evidence = Evidence(as_inputs(native).to(device), if_one_output=if_one_output)
        subject = detect(
            model, given.adapter or Adapter(), evidence, precision or None, given.chunk_size
        ).subject
        yield Probe(subject, subject.modality.sample, given.seed or 0)
