"""All the guesses about one model and its clean data, in order."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import FORWARD_LINE, UNPACK_LINE
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.modality import Channels, Modality, arranged
from lightning_xai.core.model.frozen import OpenCuts
from lightning_xai.core.model.isolation import is_out_of_memory
from lightning_xai.core.subject import Subject
from lightning_xai.core.task import Task
from lightning_xai.detect import lookups, outputs
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.batches import usual_parts
from lightning_xai.detect.calls import ways_to_call
from lightning_xai.modalities import MODALITIES, Image, Table, Text
from lightning_xai.tasks import TASKS


@dataclass
class Evidence:
    """What the guesses rest on, besides the model.

    Attributes:
        inputs: The first clean samples, as the loader gave them.
        clean: Gives as many clean samples as are asked for.
        around_hooks: Gives some clean inputs before and after Lightning's batch hooks, where there are any.
        training: Whether the weights are still changing.
        if_one_output: The task of a model with one output and no labels. By default that is an error.
    """

    inputs: Inputs
    labels: Tensor | None = None
    clean: Callable[[int], Inputs] | None = None
    loader: Iterable[Any] | None = None
    datamodule: Any = None
    around_hooks: Callable[[], tuple[Tensor, Tensor]] | None = None
    training: bool = False
    if_one_output: type[Task] | None = None


class Detected(NamedTuple):
    adapter: Adapter  # The stated one, with every guess filled in.
    subject: Subject  # The model, as that adapter reads it.
    notes: list[str]  # The guesses that could be wrong without any error.


def detect(
    model: nn.Module, stated: Adapter, evidence: Evidence, precision: Any, chunk_size: int | None
) -> Detected:
    """Guess whatever the `stated` adapter leaves out. Call it inside `isolated`."""
    modality = modality_of(model, stated, evidence)
    subject = Subject(model, modality, precision, chunk_size, stated.faster_view)
    head, seen, notes = _find_head(subject, stated, evidence.labels)
    task = outputs.task_of(stated, seen.shape[1], evidence.labels, evidence.if_one_output)
    subject.head, subject.task = partial(outputs.pick, head), task(seen.shape[1:])
    more, classes = partial(subject.outputs, modality.sample, exact=True), subject.task.classes
    output = stated.output or outputs.output_of(task, seen, more, evidence.training)
    names = _counted("class_names", stated.class_names, classes)
    names = names or lookups.class_names(classes, model, evidence.loader, evidence.datamodule)
    subject.task = task(seen.shape[1:], output, names)

    if evidence.loader is not None and evidence.inputs.values.dtype == torch.uint8 and stated.forward is None:
        _check_bytes_as_floats(subject, seen)
    unused = [name for name, tensor in list(evidence.inputs.tensors.items())[1:] if tensor.ndim == 1]
    if unused and evidence.labels is None and stated.unpack is None:
        notes.append(f"No labels were found in the batch. If they are among {unused}, add {UNPACK_LINE}.")
    filled = replace(
        stated,
        forward=subject.forward,
        unpack=stated.unpack or usual_parts,
        output=output,
        task=task.name if task in TASKS.values() else task,
        modality=modality.name if type(modality) in MODALITIES.values() else type(modality),
        head=head,
        channels=modality.channels,
        class_names=subject.task.class_names or None,
        feature_names=modality.feature_names or None,
        tokenizer=modality.tokenizer,
        **vars(modality.normalisation) if modality.normalisation else {},
    )
    return Detected(filled, subject, notes)


def _find_head(subject: Subject, stated: Adapter, labels: Tensor | None) -> tuple[Any, Tensor, list[str]]:
    """The key of the audited output, that output on the subject's sample, and any doubt about the choice."""
    axes, count = (outputs.stated_task(stated) or Task).axes, len(subject.sample)
    with torch.enable_grad():
        found = outputs.candidates(_find_call(subject, stated), count, axes, stated.head)
        if len(found) > 1 and subject.sample.values.is_floating_point():
            # Which output feeds which shows in the graph, and a frozen model builds none by itself.
            traced = subject.sample.with_values(subject.sample.values.detach().requires_grad_())
            with suppress(RuntimeError):
                whole = subject.run(traced, subject.precision.exact, OpenCuts(subject.model))
                found = outputs.candidates(whole, count, axes)
        head, notes = outputs.likeliest_head(found, count, outputs.likely_widths(labels))
        return head, widen(found[head].reshape(count, -1) if axes == 1 else found[head]), notes


def modality_of(model: nn.Module, stated: Adapter, evidence: Evidence) -> Modality:
    values, owners = evidence.inputs.values, (evidence.loader, evidence.datamodule)
    ids = values.ndim == 2 and values.dtype in (torch.int32, torch.int64)
    kind = MODALITIES[stated.modality] if isinstance(stated.modality, str) else stated.modality
    if kind is None:
        embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in model.modules())
        square = values.ndim == 3 and values.is_floating_point() and values.shape[1] == values.shape[2] >= 8
        text = ids and (embeds or evidence.inputs.key == "input_ids")
        kind = Image if values.ndim == 4 or square else Text if text else Table
    channels = stated.channels or (_channels(values) if issubclass(kind, Image) else "first")
    modality = kind(evidence.inputs, evidence.clean, channels, normalisation=stated.normalisation)
    images = values.ndim == (3 if channels == "none" else 4)
    if (issubclass(kind, Image) and not images) or (issubclass(kind, Text) and not ids):
        raise ValueError(
            f"The inputs are {values.dtype} of shape {tuple(values.shape)}, which is not {kind.name} data. "
            "Images are (B, C, H, W), (B, H, W, C) or (B, H, W), and texts are (B, n) integer ids. "
            "Correct the adapter's `modality` or `channels`."
        )
    if isinstance(modality, Image) and modality.normalisation is None:
        # A batch hook may move the channels, so each side of it is arranged by itself.
        sides = [arranged(side, _channels(side)) for side in (evidence.around_hooks or tuple)()]
        hooked = lookups.hooks_normalisation(*owners, *sides) if sides else None
        modality.normalisation = hooked or lookups.normalisation(*owners, modality.sample.values)
    if isinstance(modality, Text):
        modality.tokenizer = lookups.tokenizer(stated.tokenizer, model, *owners)
    if isinstance(modality, Table):
        width = prod(modality.shape)
        names = _counted("feature_names", stated.feature_names, width)
        names = names or lookups.names(("feature_names", "columns"), width, *owners)
        modality.feature_names = names or [f"column {number}" for number in range(width)]
    return modality


def _channels(images: Tensor) -> Channels:
    if images.ndim != 4:
        return "none"
    return "last" if images.shape[3] in (1, 3, 4) and min(images.shape[1:3]) > 4 else "first"


def _counted(field: str, names: Sequence[str] | None, count: int) -> Sequence[str] | None:
    if names is not None and len(names) != count:
        raise ValueError(f"The adapter has {len(names)} `{field}`, and the model needs {count}.")
    return names


def _find_call(subject: Subject, stated: Adapter) -> Any:
    """Sets the subject's `forward` to the first way that works, and gives its output."""
    errors = []
    for call in ways_to_call(subject.model, stated.forward, subject.sample):
        subject.forward = call
        try:
            return subject.run(subject.sample, subject.precision.exact)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
    shape = tuple(subject.modality.restore(subject.sample.values).shape)
    raise RuntimeError(
        f"Calling the model on inputs of shape {shape} failed: {errors[0]}\nIf your steps reshape or unpack "
        f"the batch first, say so with {FORWARD_LINE} or {UNPACK_LINE}."
    ) from errors[0]


def _check_bytes_as_floats(subject: Subject, as_floats: Tensor) -> None:
    """Gradients need floats, and some transforms scale only integers to [0, 1]."""
    try:
        as_bytes = subject.outputs(subject.sample.with_values(subject.sample.values.byte()), exact=True)
    except (RuntimeError, TypeError):
        return  # It takes only floats.
    if not torch.allclose(as_bytes, as_floats, rtol=1e-2, atol=1e-3, equal_nan=True):
        raise ValueError(
            "The model treats uint8 inputs differently from the same values as floats. If it scales only "
            "integers, add `adapter=Adapter(forward=lambda model, x: model(x / 255))`."
        )
