"""Audits in a Trainer give the numbers of `evaluate`, and leave training as it was."""

import copy
import math
import random

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.checkpoint import checkpoint

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import (
    ACCELERATORS,
    NOISE,
    Lit,
    Steps,
    cheap,
    fit,
    hooks_on,
    metrics_of,
    same,
    scalars,
    trainer,
)

pytestmark = pytest.mark.usefixtures("no_page")
VAL = toys.image_loader(seed=1)


def logged(metrics, stage):
    ours = {key: value for key, value in metrics.items() if key.startswith(stage) and "/id/" in key}
    return {key.removeprefix(f"{stage}_"): float(value) for key, value in ours.items()}


def validated(model, data=VAL, audits=None, **options):
    audits = audits or cheap()
    trainer(*audits, **options).validate(model, data, verbose=False)
    return audits[0].report.scalars()


def test_fit_validate_test_and_evaluate_agree():
    model, audits = Lit(), xai.default_callbacks(shifts=NOISE, max_samples=4)
    fitted = fit(*audits, model=model)
    in_fit = logged(fitted.callback_metrics, "val")
    assert {key.split("/")[0] for key in in_fit} == {"drift", "calibration", "stability", "fidelity"}
    assert logged(fitted.validate(model, VAL, verbose=False)[0], "val") == in_fit
    assert logged(fitted.test(model, VAL, verbose=False)[0], "test") == in_fit
    alone = scalars(model, VAL, audits)
    same(in_fit, {key: alone[key] for key in in_fit})


class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * (1 - 0.01 * (random.random() + np.random.rand() + torch.rand(()))), label


@pytest.mark.parametrize(("lazy", "precision"), [(False, "32-true"), (True, "bf16-mixed")])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_training_is_bit_identical(accelerator, lazy, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def weights(*audits):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        head = nn.LazyLinear(3) if lazy else nn.Linear(256, 3)
        layers = [nn.Conv2d(3, 4, 2, 2), nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3)]
        model = Lit(nn.Sequential(*layers, nn.Flatten(), head))
        model.net[2].eval()
        train, val = (Noisy(toys.images(count), toys.labels(count)) for count in (16, 4))
        options = {"accumulate_grad_batches": 4, "val_check_interval": 2, "num_sanity_val_steps": 0}
        trainer(*audits, accelerator=accelerator, precision=precision, **options).fit(
            model,
            torch.utils.data.DataLoader(train, 2, shuffle=True),
            torch.utils.data.DataLoader(val, 2),
        )
        assert model.net[1].training and not model.net[2].training and hooks_on(model) == 0
        return model.state_dict()

    audits = xai.default_callbacks(shifts=NOISE, max_samples=2)
    torch.testing.assert_close(weights(*audits), weights(), rtol=0, atol=0)
    assert audits[0].report.about["step"] == 2


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_precisions(accelerator, precision):
    model, audits = Lit(), xai.default_callbacks(shifts=NOISE, max_samples=4)
    fitted = fit(*audits, model=model, precision=precision, accelerator=accelerator)
    in_fit = audits[0].report.scalars()
    assert all(map(math.isfinite, in_fit.values()))
    assert audits[0].report.sections[0].settings["precision"] == precision
    fitted.validate(model, VAL, verbose=False)
    same(audits[0].report.scalars(), in_fit, 1e-3)
    exact = scalars(model.float(), VAL, [xai.Calibration(shifts={}, max_samples=4)])
    assert in_fit["calibration/id/nll"] == pytest.approx(exact["calibration/id/nll"], abs=0.02)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_recurrent_model(accelerator):
    torch.manual_seed(0)
    model, data = Lit(Recurrent()), toys.loader(torch.randn(8, 6, 5), toys.labels(8))
    shifts = {"scaled": xai.Transform(lambda x: 2 * x)}
    found = validated(model, data, cheap(shifts=shifts), accelerator=accelerator)
    same(found, scalars(model.cpu(), data, cheap(shifts=shifts)), 1e-2)
    assert torch.backends.cudnn.enabled


class Wrapped(Lit):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        return self.net[4:](self.how(self, self.net[:4], x))


def cached(model, body, x):
    if not hasattr(model, "scale"):
        model.scale = torch.ones(())
    return body(x) * model.scale


BODIES = {
    "no_grad": lambda model, body, x: torch.no_grad()(body)(x),
    "detach": lambda model, body, x: body(x).detach(),
    "inference_mode": lambda model, body, x: torch.inference_mode()(body)(x).clone(),
    "one_branch_under_no_grad": lambda model, body, x: torch.no_grad()(body)(x) + 0 * x.sum(),
    "frozen": lambda model, body, x: body.requires_grad_(False)(x),
    "reentrant_checkpoint": lambda model, body, x: checkpoint(body, x, use_reentrant=True),
    "checkpoint": lambda model, body, x: checkpoint(body, x, use_reentrant=False),
    "cached_tensor": cached,
    "in_place_input": lambda model, body, x: body(x.mul_(2).div_(2)),
}


@pytest.mark.parametrize("how", BODIES)
def test_backbones_give_the_plain_models_numbers(how):
    def audits():
        return [xai.AttributionDrift(["saliency", "grad_cam"], shifts=NOISE)]

    same(validated(Wrapped(BODIES[how]), audits=audits()), scalars(toys.cnn(), VAL, audits()))


def test_lazy_weights_made_under_inference_mode():
    model = Lit(nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3)))
    found = validated(model)
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(784, 3))
    plain.load_state_dict(model.net.state_dict())
    same(found, scalars(plain, VAL))


def test_a_lazy_layer_that_is_never_called():
    model, audits = Lit(), cheap()
    model.spare = nn.LazyLinear(2)
    fit(*audits, model=model)
    same(audits[0].report.scalars(), scalars(model.net, VAL))


def test_a_model_that_updates_itself_under_no_grad_stays_out_of_the_graph():
    def clamped(model, body, x):
        with torch.no_grad():
            body[0].weight.clamp_(-9, 9)
            model.total.add_(x.mean())
        return body(x)

    model = Wrapped(clamped)
    model.register_buffer("total", torch.zeros(()))
    same(scalars(model, VAL), scalars(toys.cnn(), VAL))
    assert model.total == 0 and not model.total.requires_grad


def test_compiled_module():
    audits = [xai.AttributionDrift(["saliency", "grad_cam"], shifts=NOISE)]
    same(validated(torch.compile(Lit(), backend="eager"), audits=audits), scalars(toys.cnn(), VAL, audits))


@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_audited_in_either_callback_order(order):
    model, audits = Lit(), cheap()
    callbacks = [WeightAveraging(avg_fn=get_ema_avg_fn(0.9)), *audits][::order]
    metrics = metrics_of(fit(*callbacks, model=model, max_epochs=2))
    assert metrics["val_calibration/id/nll"] == pytest.approx(metrics["val_loss"], abs=1e-6)
    assert metrics["val_loss"] != pytest.approx(metrics_of(fit(max_epochs=2))["val_loss"], abs=1e-4)


def test_pytorch_lightning_trainer():
    class Old(Steps, pytorch_lightning.LightningModule):
        pass

    model, audits = Old(), cheap()
    best = pytorch_lightning.callbacks.ModelCheckpoint(monitor="val_calibration/id/ece")
    fit(*audits, xai.Calibration(name="other"), best, model=model, package=pytorch_lightning)
    assert best.best_model_score == pytest.approx(scalars(model, VAL)["calibration/id/ece"])


def test_a_reused_trainer_audits_the_new_model_on_the_new_data():
    audits = cheap()
    fitted = fit(*audits)
    model, data = Lit(toys.cnn(activation=nn.Tanh)), toys.image_loader(6, seed=5)
    fitted.validate(model, data, verbose=False)
    same(audits[0].report.scalars(), scalars(model, data))
    same(validated(Lit(), audits=copy.deepcopy(audits)), scalars(toys.cnn(), VAL))


@pytest.mark.parametrize(
    ("every", "options", "epochs"),
    [
        (3, {"max_epochs": 7}, [2, 5, 6]),
        (None, {"max_epochs": 4, "check_val_every_n_epoch": 2}, [1, 3]),
        (3, {"max_epochs": 9, "check_val_every_n_epoch": 2}, [3, 5, 7]),
        (3, {"max_epochs": -1, "max_steps": 12}, [2, 3]),
        (None, {"val_check_interval": 1}, [0, 0, 0]),
    ],
)
def test_when_audits_run(every, options, epochs):
    audit = xai.Calibration(shifts={}, every_n_epochs=every)
    fit(audit, **options)
    assert [point["epoch"] for point in audit.report.history if point["stat"] == "ece"] == epochs


def test_a_fit_with_no_validation_step_is_audited_after_each_epoch():
    class NoValidation(Lit):
        validation_step = L.LightningModule.validation_step

    model = NoValidation()
    fitted = fit(*cheap(), model=model, max_epochs=-1, max_steps=4)
    expected = scalars(model, VAL)["calibration/id/nll"]
    assert fitted.callback_metrics["val_calibration/id/nll"] == pytest.approx(expected)


def test_fast_dev_run_is_small_and_writes_nothing(tmp_path):
    audits = xai.default_callbacks(shifts=NOISE)
    fit(*audits, val=toys.image_loader(40), fast_dev_run=True)
    assert audits[0].report.table()["n"].max() == 8
    assert not list(tmp_path.iterdir())


def test_switched_off_validation_is_pointed_out():
    with pytest.warns(UserWarning, match="limit_val_batches=0"):
        fit(*cheap(), limit_val_batches=0)


def test_a_forward_that_logs_does_not_log_our_calls():
    class Logs(Lit):
        def forward(self, x):
            self.log("calls", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
            return self.net(x)

    assert trainer(*cheap()).validate(Logs(), VAL, verbose=False)[0]["calls"] == len(VAL)


def test_a_layer_that_merges_weights_in_eval_is_unmerged_again():
    class Merging(nn.Identity):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(toys.cnn(), Merging()).train()
    scalars(model, VAL)
    assert not model[1].merged


@pytest.mark.parametrize("calls_super", [False, True])
@pytest.mark.parametrize("hook", ["setup", "on_validation_batch_end", "on_validation_epoch_end"])
def test_an_audit_may_override_a_hook(hook, calls_super):
    calls, passes = [], []

    def own(self, *args, **kwargs):
        calls.append(hook)
        if calls_super:
            getattr(xai.Calibration, hook)(self, *args, **kwargs)

    mine = type("Mine", (xai.Calibration,), {hook: own, "fit": lambda self, run: passes.append(run)})
    model = Lit()
    found = validated(model, audits=[mine(shifts={}), xai.AttributionDrift(["saliency"], shifts=NOISE)])
    same(found, scalars(model.net, VAL, [xai.Calibration(shifts={}), cheap()[0]]))
    assert calls and len(passes) == 1


def test_an_audits_own_state_is_restored_on_resume():
    class Counts(xai.Calibration):
        passes = 0

        def fit(self, run):
            self.passes += 1

        def state_dict(self):
            return {"passes": self.passes}

        def load_state_dict(self, state):
            self.passes = state["passes"]

    def audits():
        return [Counts(shifts={}), Counts(shifts={}, name="rare", every_n_epochs=2)]

    fit(*(first := audits()), max_epochs=2).save_checkpoint("last.ckpt")
    fit(*(resumed := audits()), max_epochs=4, ckpt_path="last.ckpt")
    assert [audit.passes for audit in first + resumed] == [2, 1, 4, 2]
