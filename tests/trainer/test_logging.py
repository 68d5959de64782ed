"""Keys reach loggers and monitors, on one step axis, and never stale."""

import json
import subprocess
import sys
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
import wandb
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import Lit, cheap, fit

NLL = "val_calibration/id/nll"


def calibration(**options):
    return xai.Calibration(shifts={}, **options)


def trend(audit, stat="ece"):
    return {point["epoch"]: point["value"] for point in audit.report.history if point["stat"] == stat}


def test_the_default_logger_gets_a_folder_for_each_report(no_page):
    audit = calibration()
    fitted = fit(audit, logger=True)
    fitted.validate(Lit(), toys.image_loader(), verbose=False)
    fitted.test(Lit(), toys.image_loader(), verbose=False)
    folder = Path(fitted.log_dir, "xai")
    assert sorted(path.name for path in folder.iterdir()) == ["test", "val", "val-2"]
    assert xai.Report.load(folder / "test").scalars() == audit.report.scalars()


def test_wandb_media_and_scalars_share_steps_across_a_resume(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    wandb.teardown()
    logger, last = WandbLogger(save_dir=tmp_path, offline=True), ModelCheckpoint()
    fit(calibration(), last, logger=logger, max_epochs=2)
    resumed = fit(calibration(), logger=logger, max_epochs=4, ckpt_path=last.best_model_path)
    resumed.test(Lit(), toys.image_loader(), verbose=False)
    wandb.teardown()
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", *tmp_path.glob("wandb/o*/*.wandb")]
    records = map(json.loads, subprocess.check_output(command).splitlines())
    rows = [record["history"]["item"] for record in records if "history" in record]

    def steps(start, end):
        matching = [row for row in rows if any(key.startswith(start) and key.endswith(end) for key in row)]
        return sorted({row["trainer/global_step"] for row in matching})

    assert steps(NLL, "") == [2, 5, 8, 11]
    assert steps("val_calibration/", "_type") == [2, 5, 11]
    assert steps("val_report/", "") == [5, 11]
    assert steps("test_calibration/", "_type") == steps("test_calibration/id/nll", "") == [12]


def test_media_and_scalars_share_steps_with_no_validation(no_page, monkeypatch):
    class NoValidation(Lit):
        validation_step = L.LightningModule.validation_step

    media, logger = [], CSVLogger(".")
    monkeypatch.setattr("lightning_xai.reporting.loggers._log_media", lambda *args: media.append(args[-1]))
    fit(calibration(), model=NoValidation(), logger=logger, max_epochs=2)
    assert pd.read_csv(Path(logger.log_dir, "metrics.csv"))["step"].tolist() == media == [2, 5]


def test_an_aligned_checkpoint_has_each_passs_own_score(no_page):
    audit = calibration(every_n_epochs=3)
    best = ModelCheckpoint(monitor="val_calibration/id/ece", every_n_epochs=3, save_top_k=-1)
    fit(audit, best, max_epochs=6)
    assert [float(score) for score in best.best_k_models.values()] == pytest.approx([*trend(audit).values()])


@pytest.mark.parametrize(
    ("monitor", "every", "message"),
    [
        (lambda: ModelCheckpoint(monitor=NLL), 3, "stale"),
        (lambda: ModelCheckpoint(monitor=NLL, every_n_epochs=2), 3, "stale"),
        (lambda: ModelCheckpoint(monitor=NLL, every_n_train_steps=2), 1, "val_check_interval"),
        (lambda: EarlyStopping(NLL), 3, "check_val_every_n_epoch=3"),
        (lambda: EarlyStopping("val_calibration/id/acuracy"), 1, "nearest: val_calibration/id/accuracy"),
        (lambda: EarlyStopping("val_calibration/svhn/ece"), 1, "no such key"),
    ],
)
def test_bad_monitors_are_refused_before_training(monitor, every, message):
    model = Lit()
    with pytest.raises(ValueError, match=message):
        fit(calibration(every_n_epochs=every), monitor(), model=model, max_epochs=6)
    assert model.trainer.global_step == 0


@pytest.mark.parametrize("order", [1, -1])
def test_early_stopping_and_plateau_schedulers_follow_our_keys(no_page, order):
    class Plateau(Lit):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": NLL}}

    callbacks = [calibration(), EarlyStopping(NLL, min_delta=9, patience=1)][::order]
    fitted = fit(*callbacks, model=Plateau(), max_epochs=9)
    assert fitted.current_epoch == 2
    assert fitted.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)


def test_a_monitored_stat_with_no_valid_sample_says_why(no_page):
    model = Lit()
    model.net[0].weight.requires_grad_(False).zero_()
    with pytest.raises(ValueError, match="12 of 12 are degenerate"):
        fit(*cheap(), ModelCheckpoint(monitor="val_drift/noise/saliency/iou"), model=model)


@pytest.mark.parametrize(
    ("before", "after", "epochs"),
    [({}, {}, [0, 1]), (None, {}, [1]), ({}, {"bins": 5}, [1]), ({}, {"name": "new"}, [1]), ({}, None, None)],
)
def test_resuming_with_audits_kept_added_changed_or_removed(no_page, before, after, epochs):
    first, second = ([] if options is None else [calibration(**options)] for options in (before, after))
    last = ModelCheckpoint()
    fit(*first, last)
    torch.load(last.best_model_path, weights_only=True)
    resumed = fit(*second, max_epochs=2, ckpt_path=last.best_model_path)
    torch.testing.assert_close(
        resumed.model.state_dict(), fit(max_epochs=2).model.state_dict(), rtol=0, atol=0
    )
    assert [list(trend(audit)) for audit in second] == [epochs] * len(second)
