"""All that is settled once about a model and its inputs, and that probes need."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.engine.model.subject import Subject
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.sampling import discovery
from lightning_xai.explainers import named
from lightning_xai.explainers.base import Explainer
from lightning_xai.explainers.trace import Reader
from lightning_xai.features.base import Features, widen
from lightning_xai.features.columns import Columns
from lightning_xai.features.inputs import Inputs
from lightning_xai.features.patches import Patches
from lightning_xai.features.pixels import UNKNOWN, Normalisation
from lightning_xai.features.tokens import Tokens, framing_ids


def standardise(inputs: Inputs, model: nn.Module, device: torch.device) -> Inputs:
    """On the device, free of any graph or inference mode, and in floats unless they are token ids."""
    inputs = inputs.to(device)
    inputs = inputs[torch.arange(len(inputs))] if inputs.values.is_inference() else inputs
    embeds = inputs.key == "input_ids" or any(
        isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules()
    )
    return inputs if inputs.is_text and embeds else inputs.with_values(widen(inputs.values.detach()))


class Setting:
    """A model and a batch, with no data set around them. `Run` adds the data."""

    def __init__(self, subject: Subject, sample: Inputs, seed: int) -> None:
        self.subject, self.sample, self.seed = subject, sample, seed
        # The explainers that share one backward pass, each with how many samples it will be asked for.
        self.readers: list[tuple[Reader, int]] = []

    @cached_property
    def features(self) -> Features:
        if self.sample.is_image:
            return Patches(tuple(self.sample.values.shape[1:]))
        return self._tokens() if self.sample.is_text else self._columns()

    @cached_property
    def default_explainers(self) -> list[Explainer]:
        return named.defaults(self)

    def _columns(self) -> Columns:
        return Columns(self.sample.values, from_sample=False)

    def _tokenizer_owners(self) -> tuple[object, ...]:
        return (getattr(self.subject.model, "tokenizer", None),)

    def _tokens(self) -> Tokens:
        tokenizer = discovery.find_tokenizer(*self._tokenizer_owners())
        if tokenizer is None:
            return Tokens(framing_ids(self.sample))
        # An unknown word is still a word.
        return Tokens(
            set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}, tokenizer.convert_ids_to_tokens
        )

    @property
    def known_normalisation(self) -> Normalisation | None:
        return None

    @property
    def normalisation(self) -> Normalisation:
        if self.known_normalisation is None:
            raise ValueError(UNKNOWN)
        return self.known_normalisation

    def probe(self, inputs: Inputs, labels: Tensor | None = None) -> Probe:
        return Probe(self, inputs, np.arange(len(inputs)), np.arange(len(inputs)), labels)
