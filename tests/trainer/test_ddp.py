"""Two CPU processes on loopback. Starting them is slow, so this file is also the script that they run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils import data

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import NOISE, Lit, cheap, same, scalars, trainer

X, Y = toys.images(9), toys.labels(9)


class Stream(data.IterableDataset):
    def __init__(self, splits_itself):
        self.splits_itself = splits_itself

    def __iter__(self):
        split = self.splits_itself and torch.distributed.is_initialized()
        rows = slice(torch.distributed.get_rank(), None, 2) if split else slice(None)
        return zip(X[rows], Y[rows], strict=True)


class Reversing(data.DataLoader):
    def __iter__(self):
        return ((x.flip(3), y) for x, y in super().__iter__())


def with_one_degenerate_rank():
    """Of three samples rank 1 holds the third in the seeded order. The model is flat around it."""
    order = []

    class Order(xai.Audit):
        def observe(self, probe):
            order.extend(probe.index)
            return {}

    scalars(toys.cnn(), toys.loader(X[:3], Y[:3]), [Order(shifts={})])
    images = X[:3].clone()
    images[order[2]] = 0
    return nn.Sequential(nn.ReLU(), toys.cnn()), toys.loader(images, Y[:3]), cheap()


def all_audits():
    shifts = NOISE | {
        "novel": xai.Novel(toys.image_loader(5, seed=1)),
        "twins": xai.Paired(toys.loader(X / 2, Y)),
    }
    return xai.default_callbacks(shifts=shifts)


CASES = {
    "nine": lambda: (toys.cnn(), toys.loader(X, Y), all_audits()),
    "one": lambda: (toys.cnn(), toys.loader(X[:1], Y[:1]), xai.default_callbacks(shifts=NOISE)),
    "subset": lambda: (toys.cnn(), toys.loader(X, Y, sampler=data.SubsetRandomSampler([7, 1, 4])), cheap()),
    "stream": lambda: (toys.cnn(), data.DataLoader(Stream(False), 2), cheap(max_samples=5)),
    "split_stream": lambda: (toys.cnn(), data.DataLoader(Stream(True), 2), cheap(max_samples=5)),
    "batched_dataset": lambda: (toys.cnn(), data.DataLoader(list(toys.loader(X, Y)), None), cheap()),
    "own_iter": lambda: (toys.cnn(), Reversing(data.TensorDataset(X, Y), 2), cheap(max_samples=5)),
    "degenerate": with_one_degenerate_rank,
}


def with_batch_norm():
    return Lit(nn.Sequential(nn.BatchNorm2d(3), toys.cnn()))


def fails_on_rank_one(model):
    def shift(x):
        if model.global_rank == 1 and model.current_epoch == 1:
            raise ZeroDivisionError("broken shift")
        return x

    return cheap(shifts={"broken": xai.Transform(shift)})


def run_ranks():
    results = {}

    def ddp(*callbacks, **options):
        return trainer(*callbacks, devices=2, strategy="ddp", **options)

    for name, make in CASES.items():
        net, loader, audits = make()
        ddp(*audits).test(Lit(net), loader, verbose=False)
        results[name] = audits[0].report.scalars()

    for name, audits in {"plain": [], "audited": cheap()}.items():
        best = ModelCheckpoint(name, "last", monitor="val_calibration/id/nll" if audits else None)
        model = with_batch_norm()
        ddp(*audits, best).fit(model, toys.image_loader(), toys.loader(X, Y))
        results[name] = [value.tolist() for value in model.state_dict().values()]
    results["fit"] = audits[0].report.scalars()

    class Unreadable(L.LightningDataModule):
        val_dataloader = staticmethod(toys.image_loader)
        shifts = property(lambda self: {} if self.trainer.is_global_zero else 1 / 0)

    class Normalises(Lit):
        def validation_step(self, batch, index):
            self(batch[0] - self.global_rank)

    class ThirdPart(Lit):
        def validation_step(self, batch, index):
            super().validation_step(batch[::2], index)

    ddp(*(audits := cheap())).validate(ThirdPart(), toys.loader(X, Y.flip(0), Y), verbose=False)
    results["settled"] = audits[0].report.scalars()

    model = Lit()
    failures = {
        "step": lambda: ddp(*cheap()).fit(Normalises(), toys.image_loader(), toys.loader(X, Y)),
        "in_pass": lambda: ddp(*fails_on_rank_one(model), max_epochs=3).fit(
            model, toys.image_loader(), toys.loader(X, Y)
        ),
        "before_pass": lambda: ddp(xai.Calibration()).validate(Lit(), Unreadable(), verbose=False),
    }
    for name, run in failures.items():
        with pytest.raises((ZeroDivisionError, RuntimeError, ValueError)) as error:
            run()
        results[name] = f"{error.typename}: {error.value}"
    Path(f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))


class ManyKeys(xai.Audit):
    """More than a pipe holds."""

    def observe(self, probe):
        return {f"score_{number}": probe.logits[:, 0] for number in range(400)}


def launch(folder, mode):
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    with subprocess.Popen(
        [sys.executable, __file__, mode], cwd=folder, env=environment, start_new_session=True
    ) as job:
        try:
            assert job.wait(timeout=300) == 0
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch(folder := tmp_path_factory.mktemp("ddp"), "ddp")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_one_process_numbers(ranks, name):
    assert ranks[0][name] == ranks[1][name]
    same(ranks[0][name], scalars(*CASES[name]()), 1e-4)


def test_the_degenerate_map_is_counted(ranks):
    assert ranks[0]["degenerate"]["drift/noise/saliency/degenerate"] == 1


def test_training_is_unchanged_and_the_checkpoints_weights_are_audited(ranks, folder):
    assert [rank["audited"] for rank in ranks] == [rank["plain"] for rank in ranks]
    model = with_batch_norm()
    model.load_state_dict(torch.load(folder / "audited/last.ckpt")["state_dict"])
    same(ranks[1]["fit"], scalars(model, toys.loader(X, Y)), 1e-4)


@pytest.mark.parametrize("name", ["in_pass", "before_pass"])
def test_a_failure_on_one_rank_is_an_error_on_both(ranks, name):
    assert ranks[0][name].startswith("OtherRankFailed: The audit failed on rank 1. ZeroDivisionError")
    assert ranks[1][name].startswith("ZeroDivisionError")


def test_all_ranks_follow_or_refuse_the_step_alike(ranks):
    same(ranks[1]["settled"], scalars(toys.cnn(), toys.loader(X, Y)), 1e-4)
    assert ranks[0]["step"] == ranks[1]["step"] and "other inputs" in ranks[0]["step"]


def test_a_failure_saves_the_training_run(ranks, folder):
    assert torch.load(folder / "rescue-step4.ckpt")["epoch"] == 1


def test_spawned_ranks_leave_the_report_in_the_runs_folder(tmp_path):
    launch(tmp_path, "ddp_spawn")
    model = Lit()
    model.load_state_dict(torch.load(tmp_path / "weights.pt"))
    expected = scalars(model, toys.loader(X, Y), [*cheap(), ManyKeys(name="many", shifts={})])
    same(xai.Report.load(tmp_path / "xai/val").scalars(), expected, 1e-4)


if __name__ in ("__main__", "__mp_main__"):
    xai.Report.to_html = lambda self, path: None
if __name__ == "__main__" and sys.argv[1] == "ddp":
    run_ranks()
elif __name__ == "__main__":
    spawned = Lit()
    parent = trainer(*cheap(), ManyKeys(name="many", shifts={}), devices=2, strategy="ddp_spawn")
    parent.fit(spawned, toys.image_loader(), toys.loader(X, Y))
    assert sum(key.startswith("val_many/") for key in parent.callback_metrics) == 400
    torch.save(spawned.state_dict(), "weights.pt")
