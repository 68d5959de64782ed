"""A fitted early-warning detector, for new batches outside a Trainer, and its file."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_xai.audits.warning import copies
from lightning_xai.audits.warning.novelty import PERMUTATIONS
from lightning_xai.audits.warning.scorer import SCORE, Scorer
from lightning_xai.audits.warning.signature import Readout, SavedLayer, views
from lightning_xai.core.layers import Layout
from lightning_xai.core.private import plain_name
from lightning_xai.detect.adapter import Adapter, Output
from lightning_xai.detect.batches import as_inputs
from lightning_xai.detect.model import Evidence, modality_of
from lightning_xai.engine.batch import probe_of
from lightning_xai.engine.settings import Settings
from lightning_xai.reporting.store import write_atomically

FORMAT = 1
HEADER = "lightning_xai.detector"
# The parts of an adapter, besides `forward` and `output`, that change what a detector sees.
READING = ("task", "modality", "head", "channels")


@dataclass(frozen=True)
class Verdict:
    """What a detector says of one batch. A sample with a NaN or an infinity is flagged, and scores infinity.

    Attributes:
        score: (B,), higher where a sample is less like the clean data.
        p_values: (B,), about the share of clean samples that score as high.
        flagged: (B,), true for a share of clean samples of at most the false-alarm rate.
        p_value: A test of the finite samples as a whole against clean data; 1 if there are none.
        alarm: Whether `p_value` is at most the detector's `alarm_level`, or no sample is finite.
    """

    score: Tensor
    p_values: Tensor
    flagged: Tensor
    p_value: float
    alarm: bool


@dataclass(frozen=True, eq=False)
class Detector:
    """Flags samples and batches with no label and no clean twin. `EarlyWarning` fits it.

    Attributes:
        weights: The fingerprint of the model that it was fitted to.
        shape: Of one input; empty for text, whose length varies.
        forward: The fitting adapter's `forward` where that was a name, and True where it was a function.
        stated: Likewise those of its `READING` fields that the user gave.
    """

    false_alarm_rate: float
    weights: str
    shape: list[int]
    output: Output
    forward: str | int
    readers: dict[str, Readout] = field(repr=False)
    scorer: Scorer = field(repr=False)
    stated: dict[str, str | int] = field(default_factory=dict)

    @property
    def alarm_level(self) -> float:
        """The p-value at which a batch alarms.

        Every batch is tested against the same held-out samples, and shares their luck. A fifth of the
        false-alarm rate keeps that rate for this detector, not only on average over detectors.
        """
        return max(self.false_alarm_rate / 5, 1 / (PERMUTATIONS + 1))

    def __call__(
        self, model: nn.Module, inputs: Any, *, adapter: Adapter | None = None, chunk_size: int | None = None
    ) -> Verdict:
        """Judge a batch of inputs, prepared as the clean ones were. The model is left as it was."""
        if fingerprint(model) != self.weights:
            raise ValueError(
                "This detector was fitted to other weights, so its threshold means nothing for this model. "
                "Load the audited weights into the module that was audited, or run `EarlyWarning` again."
            )
        adapter = self._adapter(adapter or Adapter())
        if (shape := list(modality_of(model, adapter, Evidence(as_inputs(inputs))).shape)) != self.shape:
            raise ValueError(
                f"This detector was fitted on inputs of shape {tuple(self.shape) or '(tokens,)'}, and each "
                f"of these has {tuple(shape) or '(tokens,)'}. Give a batch, prepared as the clean ones."
            )
        with probe_of(model, inputs, Settings(adapter=adapter, chunk_size=chunk_size)) as probe:
            if self.readers:
                probe.subject.need_gradients()
            probe.shared = [(reader, len(probe)) for reader in self.readers.values()]
            scores, sketch = self.scorer.score(views(probe, self.readers))
            finite = probe.finite.cpu()
            window = copies.window(sketch[finite], copies.points(probe)[finite].numpy())
        score = scores[SCORE].masked_fill(~finite, torch.inf)
        p_values = self.scorer.p_values(score)
        p_value = self.scorer.shift_p_value(window) if finite.any() else 1.0
        alarm = p_value <= self.alarm_level or not finite.any()
        return Verdict(score, p_values, (p_values <= self.false_alarm_rate) | ~finite, p_value, alarm)

    def _adapter(self, given: Adapter) -> Adapter:
        """The adapter that it was fitted with. Functions and classes are not saved, so they must be given."""
        saved: dict[str, Any] = self.stated | ({"forward": self.forward} if self.forward else {})
        saved = {name: value for name, value in saved.items() if getattr(given, name) is None}
        if missing := [name for name, value in saved.items() if value is True]:
            raise ValueError(
                f"This detector was fitted with your own `{missing[0]}`. Pass that `adapter` here."
            )
        # One pass does not repay building the faster view.
        return replace(given, **saved, output=self.output, faster_view=False)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file. It holds features of clean samples, and none of the model's weights."""
        plain = {name: value for name, value in vars(self).items() if name not in ("readers", "scorer")}
        header = {name: value for name, value in plain.items() if value != {}}
        taps = {role: [asdict(tap) for tap in reader.taps] for role, reader in self.readers.items()}
        metadata = {HEADER: json.dumps({"format": FORMAT, "taps": taps, **header})}
        tensors = {name: tensor.contiguous() for name, tensor in self.scorer.state.items()}
        write_atomically(Path(path).expanduser(), safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: str | Path) -> "Detector":
        """Read what `save` wrote. No code in the file is run."""
        advice = "Write one with `EarlyWarning(save_to=path)` or `audit.detector.save(path)`."
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no detector file at {path}. {advice}")
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[HEADER])
                # Copies, since the file is mapped and may be written again.
                state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is not a saved detector, or is cut short. {advice}") from error
        if (version := header.pop("format")) != FORMAT:
            raise ValueError(
                f"{path} is a detector of format {version}, and this version reads format {FORMAT}. {advice}"
            )
        readers = {}
        for role, taps in header.pop("taps").items():
            layers = tuple(SavedLayer(**tap | {"layout": Layout(**tap["layout"])}) for tap in taps)
            readers[role] = Readout(layers, role == "final")
        return cls(**header, readers=readers, scorer=Scorer(state))


def as_saved(value: Any) -> str | int:
    """A field of an adapter as a detector's file holds it."""
    return value if isinstance(value, str | int) else value is not None


def fingerprint(model: nn.Module) -> str:
    """Sums of the weights' bits: alike on any device, moved by any one change, and quick to take."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            bits = tensor.detach().to_dense().float().flatten().view(torch.int32)
            # The strided sums tell a reordering from the original.
            sums = torch.stack([bits.sum(), bits[::7].sum(), bits[: len(bits) // 2].sum()])
            digest.update(repr((plain_name(name), tuple(tensor.shape), sums.tolist())).encode())
    return digest.hexdigest()
