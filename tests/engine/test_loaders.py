"""Which samples are audited, whatever the loader."""

from itertools import count

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import Lit, cheap, fit, metrics_of, same, scalars, trainer

pytestmark = pytest.mark.usefixtures("no_page")
X, Y = toys.images(30), torch.arange(30) // 10
DATASET = data.TensorDataset(X, Y)


class Stream(data.IterableDataset):
    def __init__(self, endless=False):
        self.endless, self.read = endless, 0

    def __iter__(self):
        for number in count() if self.endless else range(30):
            self.read += 1
            yield DATASET[number % 30]


def audited(loader, **options):
    report = xai.evaluate(toys.cnn(), loader, [xai.Calibration(shifts={}, **options)])
    return set(report.samples["index"])


def test_a_sorted_set_is_drawn_from_all_over_and_alike_at_each_epoch():
    seen = []

    class Seen(xai.Audit):
        def observe(self, probe):
            seen.append(set(probe.index.tolist()))
            return {"label": probe.labels}

    fit(Seen(shifts={}, max_samples=9), val=data.DataLoader(DATASET, 4), max_epochs=2)
    assert seen[-1] == seen[-2] and len(seen[-1]) == 9
    assert {index // 10 for index in seen[-1]} == {0, 1, 2}


def test_a_smaller_draw_nests_in_a_larger_one_and_the_seed_changes_it():
    loader = data.DataLoader(DATASET, 4)
    assert (
        audited(loader, max_samples=5)
        < audited(loader, max_samples=9)
        != audited(loader, max_samples=9, seed=1)
    )


SUBSET = [3, 4, 11, 29, 17]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler(SUBSET)},
        {"sampler": data.SubsetRandomSampler(torch.tensor(SUBSET))},
        {"sampler": torch.tensor(SUBSET).numpy()},
        {"sampler": data.WeightedRandomSampler([float(i in SUBSET) for i in range(30)], 50)},
        {"batch_sampler": [SUBSET[:2], SUBSET[2:]]},
    ],
)
def test_only_a_samplers_subset_is_audited(options):
    assert audited(data.DataLoader(DATASET, **options)) == set(SUBSET)


LOADERS = {
    "shuffled": lambda: data.DataLoader(DATASET, 7, shuffle=True, drop_last=True),
    "single": lambda: data.DataLoader(list(DATASET), 1),
    "stream": lambda: data.DataLoader(Stream(), 7),
    "batches": lambda: list(data.DataLoader(DATASET, 7)),
    "generator": lambda: iter(data.DataLoader(DATASET, 7)),
    "batched_dataset": lambda: data.DataLoader(list(data.DataLoader(DATASET, 7)), None),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_every_kind_of_loader_gives_the_same_numbers(kind):
    expected = scalars(toys.cnn(), data.DataLoader(DATASET, 4), cheap(max_samples=10))
    same(scalars(toys.cnn(), LOADERS[kind](), cheap(max_samples=10)), expected)


class OnePosition(data.IterableDataset):
    def __iter__(self):
        self.at = -1
        return self

    def __next__(self):
        self.at += 1
        if self.at == 30:
            raise StopIteration
        return DATASET[self.at]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: data.DataLoader(OnePosition(), 4),
        lambda: data.DataLoader(DATASET, 4, num_workers=1, persistent_workers=True),
        lambda: data.DataLoader(Stream(), 4, num_workers=1, persistent_workers=True),
    ],
)
def test_validation_is_not_cut_short(loader):
    metrics = metrics_of(fit(xai.Calibration(shifts={}), val=loader(), max_epochs=2))
    assert metrics["val_loss"] == pytest.approx(metrics["val_calibration/id/nll"], abs=1e-6)


def test_an_endless_stream_is_read_as_far_as_validation_reads_it():
    stream, twins = Stream(endless=True), data.DataLoader(Stream(endless=True), 7)
    audit = xai.Calibration(shifts={"twins": xai.Paired(twins)}, max_samples=20)
    with pytest.warns(UserWarning, match="first 80"):
        metrics = fit(audit, val=data.DataLoader(stream, 4), limit_val_batches=20).callback_metrics
    assert metrics["val_calibration/twins/nll"] == metrics["val_calibration/id/nll"]
    assert stream.read < 400


@pytest.mark.parametrize(
    ("combine", "name"),
    [
        (lambda named: list(named.values()), "loader_1"),
        (dict, "svhn"),
        (lambda named: CombinedLoader(named, "sequential"), "svhn"),
    ],
)
def test_further_loaders_get_label_free_measures_only(combine, name):
    audit, named = xai.Calibration(), {"clean": toys.image_loader(), "svhn": toys.image_loader(seed=2)}
    with pytest.warns(UserWarning, match=f"labels of '{name}' are not used"):
        fit(audit, val=combine(named), num_sanity_val_steps=0)
    assert [key for key in audit.report.scalars() if name in key] == [f"calibration/{name}/confidence"]
    assert len(audit.report.notes) == 1


def test_an_audits_own_data_beats_the_trainers():
    own = toys.image_loader(5, seed=3)
    audits = cheap(data=own)
    trainer(*audits).test(Lit(), toys.image_loader(), verbose=False)
    same(audits[0].report.scalars(), scalars(toys.cnn(), own))


def test_an_empty_loader_is_an_error():
    with pytest.raises(ValueError, match="no samples"):
        audited([])
