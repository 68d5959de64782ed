"""Perceptrons for tables."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_xai.models.classifier import Classifier


def _build(model: LightningModule, sizes: Sequence[int]) -> None:
    net = nn.Sequential()
    for into, out in pairwise(sizes):
        linear = nn.Linear(into, out, device=model.device, dtype=model.dtype)
        nn.init.xavier_uniform_(linear.weight)
        net.extend(nn.Sequential(linear, nn.ReLU()))
    model.net = net[:-1]


def _table(trainer: Trainer, needed: str) -> Any:
    data = getattr(trainer, "datamodule", None)
    if not getattr(data, "feature_names", None):
        raise ValueError(f"Give the model {needed}, or use it with a CSVDataModule, which supplies them.")
    return data


class MLPRegressor(LightningModule):
    """ReLU layers and one output, in the target's own units, trained with Adam on the squared error.

    Args:
        in_features: The number of columns. By default the datamodule's.
        hidden: The size of each hidden layer.
        lr: Adam's learning rate.
    """

    net: nn.Module
    centre: Tensor
    scale: Tensor
    untrained = True

    def __init__(
        self, in_features: int | None = None, hidden: Sequence[int] = (128,), lr: float = 1e-3
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        # The network works near unit scale whatever the target's: house prices would take for ever.
        self.register_buffer("centre", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(1.0))
        if in_features:
            _build(self, [in_features, *hidden, 1])

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if getattr(data, "classes", None):
            raise ValueError(
                "The target holds classes. Use MLPClassifier, or give the data task='regression'."
            )
        if not self.hparams["in_features"]:
            self.hparams["in_features"] = len(_table(self.trainer, "in_features").feature_names)
            _build(self, [self.hparams["in_features"], *self.hparams["hidden"], 1])
        if stage == "fit" and self.untrained and (moments := getattr(data, "target_moments", None)):
            self.centre.fill_(moments[0])
            self.scale.fill_(moments[1])
            self.untrained = False

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.untrained = False

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.hparams["in_features"]:
            raise ValueError("Outside a Trainer, MLPRegressor needs in_features.")
        return self.net(inputs).squeeze(-1).to(self.scale.dtype) * self.scale + self.centre

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._step(batch, "train") / self.scale**2

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._step(batch, "test")

    def _step(self, batch: tuple[Tensor, Tensor], stage: str) -> Tensor:
        inputs, targets = batch
        outputs = self(inputs)
        loss = F.mse_loss(outputs, targets.reshape_as(outputs).to(outputs.dtype))
        self.log(f"{stage}_loss", loss, prog_bar=True, sync_dist=not self.training, batch_size=len(inputs))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["lr"])


class MLPClassifier(Classifier):
    """ReLU layers and one logit for each class.

    Args:
        in_features: The number of columns. By default the datamodule's.
        num_classes: The number of outputs. By default the datamodule's.
        hidden: The size of each hidden layer.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
        warmup_epochs: The length of the linear warm-up, cut to a tenth of the run.
        label_smoothing: Applied in training only.
    """

    def __init__(
        self,
        in_features: int | None = None,
        num_classes: int | None = None,
        hidden: Sequence[int] = (128,),
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        warmup_epochs: float = 0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if in_features and num_classes:
            _build(self, [in_features, *hidden, num_classes])

    def setup(self, stage: str) -> None:
        if hasattr(self, "net"):
            return
        data = _table(self.trainer, "in_features and num_classes")
        if not data.classes:
            raise ValueError(
                "The target holds numbers. Use MLPRegressor, or give the data task='classification'."
            )
        self.hparams.update(in_features=len(data.feature_names), num_classes=len(data.classes))
        _build(self, [len(data.feature_names), *self.hparams["hidden"], len(data.classes)])
