"""Proof that a checkpoint holds the model that was trained."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor


class ReloadCheck(Callback):
    """After training, rebuilds the model from its newest checkpoint and requires identical outputs.

    The model must take the first item of a validation batch, and be rebuilt by `load_from_checkpoint` alone.
    Afterwards `verified` is the path of the checkpoint that passed.

    Args:
        samples: How many validation inputs to compare on.
    """

    def __init__(self, samples: int = 16) -> None:
        if samples < 1:
            raise ValueError(f"samples must be at least 1, not {samples}.")
        self.samples = samples
        self.verified: str | None = None
        self._inputs: Tensor | None = None
        self._expected: dict[int, Tensor] = {}

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._inputs is None:
            self._inputs = batch[0][: self.samples].clone()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._inputs is not None and trainer.is_global_zero:
            self._expected[trainer.global_step] = self._outputs(pl_module, self._inputs)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        saver = trainer.checkpoint_callback
        path = getattr(saver, "last_model_path", "") or getattr(saver, "best_model_path", "")
        saved = torch.load(path, map_location="cpu", weights_only=True) if path else {}
        step = saved.get("global_step", -1)
        if self._inputs is None or step not in self._expected:
            rank_zero_warn(
                "ReloadCheck checked nothing: this run saved no checkpoint after a validation batch."
            )
            return
        # Building a model draws random numbers.
        with torch.random.fork_rng(devices=[]):
            twin = type(pl_module).load_from_checkpoint(path, map_location="cpu", weights_only=True)
        # Loaded again after the cast, or float64 weights would have passed through float32.
        # Weight averaging moves the weights that were being trained to a key of their own.
        weights = saved.get("current_model_state", saved["state_dict"])
        twin.to(pl_module.device, pl_module.dtype).load_state_dict(weights)
        outputs = self._outputs(twin, self._inputs)
        if not torch.allclose(outputs, self._expected[step], rtol=0, atol=0, equal_nan=True):
            raise RuntimeError(
                f"{path} does not reload to the model that was saved: outputs differ by up to "
                f"{(outputs - self._expected[step]).abs().max():.3g}. Keep all that the model needs in "
                "its parameters, buffers and saved hyperparameters."
            )
        self.verified = path
        rank_zero_info(f"{path} reloads to identical outputs.")

    @staticmethod
    def _outputs(model: LightningModule, inputs: Tensor) -> Tensor:
        flags = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with torch.no_grad():
                inputs = inputs.to(model.dtype) if inputs.is_floating_point() else inputs
                return model(inputs.to(model.device)).cpu()
        finally:
            for module, flag in flags.items():
                module.training = flag
