"""A plain LightningModule and a quiet Trainer, as the tests of callbacks use them."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F

import lightning_xai as xai
from tests.support import toys

NOISE = {"noise": xai.Corruption("gaussian_noise", 3)}
QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 1,
}
no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
ACCELERATORS = ["cpu", pytest.param("cuda", marks=no_cuda)]


class Steps:
    def __init__(self, net=None):
        super().__init__()
        self.net = (toys.cnn() if net is None else net).train()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, index, dataloader_idx=0):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Lit(Steps, L.LightningModule):
    pass


def trainer(*callbacks, package=L, **options):
    saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    return package.Trainer(callbacks=list(callbacks), **QUIET | {"enable_checkpointing": saves} | options)


def fit(*callbacks, model=None, val=None, ckpt_path=None, **options):
    fitted = trainer(*callbacks, **options)
    val = toys.image_loader(seed=1) if val is None else val
    fitted.fit(Lit() if model is None else model, toys.image_loader(), val, ckpt_path=ckpt_path)
    return fitted


def metrics_of(fitted):
    return {key: float(value) for key, value in fitted.callback_metrics.items()}


def cheap(**common):
    """One audit that takes gradients and one that reads labels."""
    common = {"shifts": NOISE} | common
    return [xai.AttributionDrift(["saliency"], **common), xai.Calibration(**common)]


def scalars(model, data, audits=None, **options):
    return xai.evaluate(model, data, audits or cheap(), **options).scalars()


def same(found, expected, tolerance=1e-5):
    assert expected
    assert found == pytest.approx(expected, abs=tolerance)


def hooks_on(model):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    own = sum(len(getattr(module, kind)) for module in model.modules() for kind in kinds)
    return own + len(torch.nn.modules.module._global_forward_pre_hooks)
