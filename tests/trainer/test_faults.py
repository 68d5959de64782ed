"""A failure is early where it can be, never swallowed, and never costs the training run."""

import errno
import gc
import re
import weakref

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ParallelStrategy

import lightning_xai as xai
from lightning_xai.trainer.lookups import check_strategy
from tests.support import toys
from tests.support.trainers import NOISE, Lit, cheap, fit, hooks_on, scalars, trainer

pytestmark = pytest.mark.usefixtures("no_page")


def failing_from(model, step):
    def shift(x):
        if model.global_step >= step:
            raise ZeroDivisionError("broken shift")
        return x

    return {"broken": xai.Transform(shift)}


def rescue_of(error):
    return re.search(r"ckpt_path='(.*)'", str(error.value))[1]


class Zeroed(L.Callback):
    """Swaps other weights in for validation, as hand-written EMA callbacks do."""

    def on_validation_start(self, trainer, model):
        self.kept = model.net[6].bias.detach().clone()
        model.net[6].bias.data.zero_()

    def on_validation_end(self, trainer, model):
        model.net[6].bias.data.copy_(self.kept)


@pytest.mark.parametrize(
    "others",
    [
        lambda: [],
        lambda: [Zeroed()],
        lambda: [Zeroed(), ModelCheckpoint(monitor="val_calibration/id/ece")],
        lambda: [EarlyStopping("val_calibration/id/ece", patience=9)],
    ],
)
def test_a_failed_audit_saves_a_checkpoint_that_resumes_exactly(others):
    model, callbacks = Lit(), others()
    with pytest.raises(ZeroDivisionError, match="broken shift") as error:
        fit(*cheap(shifts=failing_from(model, 6)), *callbacks, model=model, max_epochs=3)
    assert hooks_on(model) == 0 and model.global_step == 6
    assert not any("epoch=1" in getattr(callback, "best_model_path", "") for callback in callbacks)
    assert xai.Report.load("xai/val").about["epoch"] == 0
    resumed = fit(max_epochs=3, ckpt_path=rescue_of(error))
    torch.testing.assert_close(
        resumed.model.state_dict(), fit(max_epochs=3).model.state_dict(), rtol=0, atol=0
    )


def test_a_failure_within_an_epoch_stops_before_the_next_step():
    model = Lit()
    with pytest.raises(ZeroDivisionError) as error:
        fit(*cheap(shifts=failing_from(model, 2)), model=model, val_check_interval=1)
    assert torch.load(rescue_of(error))["global_step"] == 2
    assert fit(ckpt_path=rescue_of(error), val_check_interval=1).global_step == 3


def test_a_page_that_cannot_be_written_costs_no_training(monkeypatch):
    def full(self, path):
        raise OSError("disk full")

    monkeypatch.setattr(xai.Report, "to_html", full)
    with pytest.raises(OSError, match="disk full") as error:
        fit(xai.Calibration(shifts={}))
    assert torch.load(rescue_of(error))["global_step"] == 3


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device", "somewhere")


@pytest.mark.parametrize("where", ["report_dir", "default_root_dir"])
def test_an_unwritable_folder_is_found_before_the_first_step(where, tmp_path):
    (tmp_path / "file").touch()
    model, folder = Lit(), {where: tmp_path / "file/below"}
    audit = xai.Calibration(shifts={}, report_dir=folder.pop("report_dir", None))
    with pytest.raises(OSError, match="report_dir="):
        fit(audit, model=model, **folder)
    assert model.global_step == 0


def test_a_full_disk_names_the_rescue_checkpoint_in_whichever_folder_takes_it(monkeypatch, tmp_path):
    monkeypatch.setattr(xai.Report, "save", full_disk)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="No space left on device: 'somewhere'") as error:
        fit(xai.Calibration(shifts={}, report_dir="reports"), default_root_dir="file")
    assert error.value.errno == errno.ENOSPC
    assert torch.load(rescue_of(error))["global_step"] == 3


def test_a_failed_rescue_or_page_does_not_hide_the_first_error(monkeypatch):
    monkeypatch.setattr(L.Trainer, "save_checkpoint", full_disk)
    monkeypatch.setattr(xai.Report, "to_html", full_disk)
    model = Lit()
    with pytest.raises(ZeroDivisionError, match=r"broken shift\n.*could not be saved.*No space"):
        fit(*cheap(shifts=failing_from(model, 6)), model=model, max_epochs=2)


def test_fifty_validations_one_of_which_raises_leave_nothing_behind():
    model, broken, alive = Lit(), [], []
    shift = xai.Transform(lambda x: x.flip(3) if not broken else 1 / 0)
    audit = xai.AttributionDrift(["grad_cam"], shifts={"flip": shift}, max_samples=2)
    runner, data = trainer(audit, fast_dev_run=True), toys.image_loader(2)
    for number in range(50):
        broken[:] = [True] * (number == 20)
        if broken:
            with pytest.raises(ZeroDivisionError):
                runner.validate(model, data, verbose=False)
        else:
            runner.validate(model, data, verbose=False)
        assert hooks_on(model) == 0
        if number in (10, 49):
            gc.collect()
            alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert alive[1] <= alive[0]


def test_a_pass_leaves_no_samples_for_the_cycle_collector():
    runs = []

    class Spy(xai.Calibration):
        def prepare(self, run):
            runs.append(weakref.ref(run))
            super().prepare(run)

    gc.disable()
    try:
        fit(Spy(name="spy", shifts=NOISE), *xai.default_callbacks(shifts=NOISE, max_samples=4))
        assert [run() for run in runs] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_running_out_of_memory_names_chunk_size(error):
    class Small(Lit):
        def forward(self, x):
            if len(x) > 4:
                raise error
            return self.net(x)

    with pytest.raises(torch.OutOfMemoryError, match="chunk_size"):
        scalars(Small(), toys.image_loader())
    assert scalars(Small(), toys.image_loader(), cheap(chunk_size=4))["calibration/id/nll"] > 0


@pytest.mark.parametrize(
    "setting",
    [
        {"max_samples": 0},
        {"max_samples": 10**9},
        {"every_n_epochs": 1.5},
        {"seed": -1},
        {"chunk_size": True},
        {"precision": "8"},
        {"adapter": {}},
        {"data": toys.image_loader().dataset},
        {"shifts": [NOISE]},
    ],
)
def test_bad_settings_fail_at_construction(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        xai.default_callbacks(**setting)


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize(
    ("audits", "message"),
    [
        (lambda: [xai.Calibration(), xai.Calibration()], "name="),
        (lambda: [xai.AttributionDrift([xai.GradCAM("nowhere")])], "nowhere"),
        (lambda: cheap(shifts={"short": xai.Paired(toys.image_loader(8))}), "do not line up"),
        (lambda: cheap(shifts={"small": xai.Transform(lambda x: x[:1])}), "one twin for each"),
        (lambda: cheap(data=iter(toys.image_loader())), "only once"),
        (lambda: cheap(adapter=xai.Adapter(forward="nowhere")), "nowhere"),
    ],
)
def test_bad_settings_fail_before_the_first_step(audits, message, sanity):
    model = Lit()
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        fit(*audits(), model=model, num_sanity_val_steps=sanity)
    assert model.trainer.global_step == 0


def test_a_fit_with_no_data_to_audit_is_refused():
    with pytest.raises(ValueError, match="data=loader"):
        trainer(*cheap()).fit(Lit(), toys.image_loader())


@pytest.mark.parametrize("kind", [FSDPStrategy, DeepSpeedStrategy, ParallelStrategy])
def test_strategies_that_cannot_be_served_are_refused_with_the_reason(kind):
    concrete = type(kind.__name__, (kind,), {})
    concrete.__abstractmethods__ = frozenset()
    with pytest.raises(ValueError, match=f"{kind.__name__}, which (gives each rank|is neither)"):
        check_strategy(object.__new__(concrete))
