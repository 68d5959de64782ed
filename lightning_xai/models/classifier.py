"""What the ready-made classifiers share: steps, the training recipe and loading weights."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

MAX_WARMUP_SHARE = 0.1  # Of all steps, so that a short run still spends most of its time learning.


def warm_cosine(step: int, warmup: int, total: float) -> float:
    """The share of the peak learning rate at a step: a linear rise, then half a cosine wave."""
    if step < warmup:
        return (step + 1) / warmup
    return 0.5 + 0.5 * math.cos(math.pi * min(1, (step - warmup) / max(1, total - warmup)))


def read_weights(path: str) -> dict[str, Tensor]:
    """A safetensors file's tensors, saved from a backbone or from one of these modules."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"No weights at {Path(path).absolute()}. Give a .safetensors file's path.")
    try:
        return {key.removeprefix("net."): value for key, value in load_file(path).items()}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or not a safetensors file ({error}). "
            "A Lightning checkpoint goes to `ckpt_path`, not to `weights`."
        ) from error


class Classifier(LightningModule):
    """Trains `self.net` with label smoothing, AdamW, a warm-up and a cosine decay over the Trainer's run.

    Subclasses save the hyperparameters `lr`, `weight_decay`, `warmup_epochs` and `label_smoothing`.
    """

    net: nn.Module
    untrained = True  # As constructed: the command line warns before it audits random weights.
    channels_last = False

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def load_weights(self, path: str) -> None:
        weights, own = read_weights(path), self.net.state_dict()
        shapes = {(key, value.shape) for key, value in weights.items()}
        unfit = sorted({key for key, _ in shapes ^ {(key, value.shape) for key, value in own.items()}})
        unfit = [key for key in unfit if not key.endswith("num_batches_tracked")]
        if unfit:
            raise ValueError(
                f"{path} does not fit this {type(self).__name__}: {len(unfit)} tensors are missing, extra or "
                f"of another shape, such as {unfit[0]!r}. Use the model and sizes that it was saved from."
            )
        self.net.load_state_dict(weights)
        self.untrained = False

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint holds the weights, so loading it must not need the file that they came from.
        if self.hparams.get("weights"):
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["weights"] = None

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._step(batch, "test")

    def _step(self, batch: tuple[Tensor, Tensor], stage: str) -> Tensor:
        inputs, labels = batch
        if self.channels_last:
            # Convolutions follow their input's layout, so the weights can keep the ordinary one.
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        logits = self(inputs).float()
        smoothing = self.hparams["label_smoothing"] if self.training else 0.0
        loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
        scores = {f"{stage}_loss": loss, f"{stage}_accuracy": (logits.argmax(1) == labels).float().mean()}
        self.log_dict(scores, prog_bar=True, sync_dist=not self.training, batch_size=len(labels))
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(
            self.parameters(), lr=self.hparams["lr"], weight_decay=self.hparams["weight_decay"]
        )
        total = self.trainer.estimated_stepping_batches
        if total < 0:  # A run with no end.
            return optimizer
        per_epoch = self.trainer.num_training_batches / self.trainer.accumulate_grad_batches
        warmup = int(min(MAX_WARMUP_SHARE * total, self.hparams["warmup_epochs"] * per_epoch))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_cosine(step, warmup, total))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
