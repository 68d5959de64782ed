"""All the guesses about one model and its clean data, in order."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.modality import Channels, Modality, arranged
from lightning_xai.core.model.frozen import OpenCuts
from lightning_xai.core.model.isolation import is_out_of_memory
from lightning_xai.core.subject import Subject
from lightning_xai.core.task import Task
from lightning_xai.detect import batches, labels, lookups, outputs
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.calls import find_call
from lightning_xai.detect.choice import Trial, choose, unsettled
from lightning_xai.detect.flow import Flow, Node, followed
from lightning_xai.detect.parts import Parts
from lightning_xai.detect.reader import Reader
from lightning_xai.modalities import MODALITIES, Image, Table, Text
from lightning_xai.tasks import TASKS, Classification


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
    reader = stated.unpack if isinstance(stated.unpack, Reader) else None
    if reader and not reader.settled:
        reader.settle(_find_reading(model, stated, reader, evidence, precision, chunk_size))
    unpack = reader.choices[0] if reader else stated.unpack
    modality = modality_of(model, stated, evidence)
    subject = Subject(model, modality, precision, chunk_size, stated.faster_view)
    subject.loader_size = getattr(evidence.loader, "batch_size", None)
    heads, notes = _find_heads(subject, stated), []
    head = next(iter(heads))
    if len(heads) > 1:
        head = outputs.likeliest_head(
            stated, _run(subject, stated, heads, [modality.sample]), evidence.labels
        )
    if stated.head is None and head is not None and evidence.labels is not None:
        _check_head(subject, stated, head, evidence.labels)
    seen = heads[head]
    task = outputs.task_of(stated, seen.shape[1], evidence.labels, evidence.if_one_output)
    subject.head, subject.task = partial(outputs.pick, head), task(seen.shape[1:])
    subject.settle()
    if stated.modality is None and isinstance(modality, Text) and modality.holds_codes(subject):
        return detect(model, replace(stated, modality=Table.name), evidence, precision, chunk_size)
    more, classes = partial(subject.outputs, modality.sample, exact=True), subject.task.classes
    output = stated.output or outputs.output_of(task, seen, more, partial(_tail, subject), evidence.training)
    names = _counted("class_names", stated.class_names, classes)
    names = names or lookups.class_names(classes, model, evidence.loader, evidence.datamodule)
    subject.task = task(seen.shape[1:], output, names)

    if evidence.loader is not None and evidence.inputs.values.dtype == torch.uint8 and stated.forward is None:
        _check_bytes_as_floats(subject, seen)
    if evidence.labels is not None and task is Classification and seen.shape[1] > 1:
        if reader and not isinstance(unpack, Parts):
            labels.check_not_a_column(batch := reader.seen[0], batches.split(batch, unpack)[1], seen.shape[1])
        if stated.task is None and seen.shape[1] > 2:
            labels.check_not_one_output(more, evidence.labels, 0.5 * (output == "probabilities"))
    if evidence.labels is None and reader and reader.stated is None and isinstance(unpack, Parts):
        notes += _unused_labels(unpack, evidence.inputs)
    if reader:
        reader.seen.clear()
    filled = replace(
        stated,
        forward=subject.forward,
        unpack=unpack,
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


def subject_on(
    model: nn.Module, stated: Adapter, inputs: Inputs, precision: Any, chunk_size: int | None = None
) -> Subject:
    """For trying one reading of a batch."""
    modality = modality_of(model, replace(stated, feature_names=None), Evidence(inputs))
    subject = Subject(model, modality, precision, chunk_size, False)
    subject.loader_size = len(inputs)
    return subject


def _find_reading(
    model: nn.Module,
    stated: Adapter,
    reader: Reader,
    evidence: Evidence,
    precision: Any,
    chunk_size: int | None,
) -> Any:
    trials, device = [], evidence.inputs.values.device
    for parts in reader.choices if len(reader.choices) > 1 else ():
        try:
            read = [batches.split(batch, parts) for batch in reader.seen]
            inputs = [one.to(device) for one, _ in read]
            subject = subject_on(model, stated, inputs[0], precision, chunk_size)
            heads = _run(subject, stated, _find_heads(subject, stated), map(subject.modality.prepare, inputs))
            found = torch.cat([own.to(device) for _, own in read])
            batches.checked_labels(found, sum(map(len, inputs)))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            continue
        trials.append(Trial(parts, found, heads, outputs.fits_of(stated, heads, found)))
    if trials or len(reader.choices) == 1:
        return choose(trials) if trials else reader.choices[0]
    # Most likely the model cannot be called at all, which this reports.
    _find_heads(subject_on(model, stated, evidence.inputs, precision, chunk_size), stated)
    raise unsettled(reader.choices)


def _find_heads(subject: Subject, stated: Adapter) -> dict[Any, Tensor]:
    """The outputs that may be the prediction, on the subject's sample."""
    axes = outputs.axes_of(stated)
    with torch.enable_grad():
        whole = find_call(subject, stated.forward)
        found = outputs.candidates(whole, count := len(subject.sample), axes, stated.head)
        if len(outputs.by_name(list(found))) > 1 and subject.sample.values.is_floating_point():
            # Which output feeds which shows in the graph, and a frozen model builds none by itself.
            traced = subject.sample.with_values(subject.sample.values.detach().requires_grad_())
            with suppress(RuntimeError):
                whole = subject.run(traced, subject.precision.exact, OpenCuts(subject.model))
                found = outputs.candidates(whole, count, axes)
        return {key: _rows(found[key], count, axes) for key in outputs.heads_among(found, count)}


def _rows(output: Tensor, count: int, axes: int) -> Tensor:
    return widen(output.reshape(count, -1) if axes == 1 else output)


@torch.no_grad()
def _run(subject: Subject, stated: Adapter, keys: Iterable[Any], data: Iterable[Inputs]) -> dict[Any, Tensor]:
    """Several heads' outputs on all these inputs."""
    found: dict[Any, list[Tensor]] = {key: [] for key in keys}
    for chunk in (inputs[rows] for inputs in data for rows in subject.chunks(len(inputs))):
        whole = subject.run(chunk, subject.precision.exact)
        for key, parts in found.items():
            parts.append(_rows(outputs.pick(key, whole), len(chunk), outputs.axes_of(stated)))
    return {key: torch.cat(parts) for key, parts in found.items()}


def _check_head(subject: Subject, stated: Adapter, head: Any, known: Tensor) -> None:
    if len(rivals := outputs.rivals_of(head, subject.run(subject.sample, subject.precision.exact))) > 1:
        outputs.check_not_outdone(stated, _run(subject, stated, rivals, [subject.modality.sample]), known)


def _tail(subject: Subject) -> frozenset[str]:
    flow = Flow(device=subject.device)
    output = subject.head(followed(subject, subject.sample, subject.precision.exact, flow))
    return flow.nodes.get(output, Node()).tail


def _unused_labels(parts: Parts, inputs: Inputs) -> list[str]:
    lines = [
        f"`adapter=Adapter(unpack={Parts(tuple(one for one in parts.inputs if one[0] != name), place)!r})`"
        for name, place in parts.inputs
        if name != inputs.key and name in inputs.tensors and inputs.tensors[name].numel() == len(inputs)
    ]
    return [f"No labels were found in the batch. If it has some, add {' or '.join(lines)}."] if lines else []


def modality_of(model: nn.Module, stated: Adapter, evidence: Evidence) -> Modality:
    values, owners = evidence.inputs.values, (evidence.loader, evidence.datamodule)
    ids = values.ndim == 2 and values.dtype in (torch.int32, torch.int64)
    kind = MODALITIES[stated.modality] if isinstance(stated.modality, str) else stated.modality
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in model.modules())
    if kind is None:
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
        modality.integers = embeds and values.dtype in (torch.int32, torch.int64)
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
