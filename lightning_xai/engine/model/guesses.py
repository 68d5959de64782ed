"""Where reading the model and its batches took a guess that could be wrong without any error."""

import torch

from lightning_xai.engine.model.reading import UNPACK_LINE
from lightning_xai.engine.model.subject import Subject


def notes(subject: Subject, labels_settled: bool) -> list[str]:
    found = [subject.doubt] if subject.doubt else []
    unused = [name for name, extra in subject.sample.extras.items() if extra.ndim == 1]
    if unused and not labels_settled:
        found.append(f"No labels were found in the batch. If they are among {unused}, add {UNPACK_LINE}.")
    return found


def check_bytes_as_floats(subject: Subject) -> None:
    """Gradients need floats, and some transforms scale only integers to [0, 1]."""
    sample = subject.sample
    try:
        as_bytes = subject.outputs(sample.with_values(sample.values.byte()), exact=True)
    except (RuntimeError, TypeError):
        return  # It takes only floats.
    if not torch.allclose(as_bytes, subject.sample_outputs, rtol=1e-2, atol=1e-3, equal_nan=True):
        raise ValueError(
            "The model treats uint8 inputs differently from the same values as floats. If it scales only "
            "integers, add `adapter=Adapter(forward=lambda model, x: model(x / 255))`."
        )
