import lightning as L
import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import Lit


def fit(*callbacks, **options):
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, callbacks=[xai.Calibration(), *callbacks], **options
    )
    trainer.fit(Lit(), toys.image_loader(), toys.image_loader())


@pytest.mark.parametrize("enabled", [True, False])
def test_the_bar_follows_the_trainers_setting(enabled, capsys, monkeypatch, no_page):
    monkeypatch.setattr("lightning_xai.engine.progress.DELAY_SECONDS", 0)
    fit(*[TQDMProgressBar()] * enabled, enable_progress_bar=enabled)
    assert ("Auditing" in capsys.readouterr().err) == enabled


def test_each_pass_is_a_row_of_a_rich_display(no_page):
    pytest.importorskip("rich")
    bar = RichProgressBar()
    fit(bar)
    rows = [(task.completed, task.visible) for task in bar.progress.tasks if task.description == "Auditing"]
    assert rows == [(pytest.approx(100), False)] * 2
