"""Audits read data as the user's loader would, and leave it as it was."""

import os
import random

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import lightning_xai as xai
from tests.support import toys
from tests.support.files import write_folders
from tests.support.trainers import Lit, same, scalars, trainer

pytestmark = [pytest.mark.usefixtures("no_page"), pytest.mark.filterwarnings("ignore::UserWarning")]
X, Y = toys.images(24), toys.labels(24)


def test_a_dataset_that_workers_read_is_never_read_in_this_process():
    class OnlyInWorkers(data.Dataset):
        parent = os.getpid()

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            assert os.getpid() != self.parent
            return X[index].flatten()[:6], Y[index]

    def audited(loader):
        torch.manual_seed(0)
        audits = [xai.Calibration(), xai.SurrogateFidelity(fit_on=loader), xai.AttributionDrift()]
        return scalars(nn.Linear(6, 3), loader, audits, shifts={"twins": xai.Paired(loader)})

    same(
        audited(data.DataLoader(OnlyInWorkers(), 8, num_workers=1)),
        audited(toys.loader(X.flatten(1)[:, :6], Y)),
    )


GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(0), lambda rng: torch.rand((), generator=rng)),
    "numpy": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "legacy numpy": (lambda: np.random.RandomState(0), lambda rng: rng.rand()),
    "python": (lambda: random.Random(0), lambda rng: rng.random()),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_of_a_dataset_a_loader_and_a_transform_are_left_alone_and_seeded(kind, streamed):
    make, draw = GENERATORS[kind]

    class Noisy(data.Dataset):
        rng = make()

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return X[index] * draw(self.rng), Y[index]

    class Own(data.DataLoader):
        def __iter__(self):
            return super().__iter__()

    order, rng = torch.Generator().manual_seed(1), make()
    loader = (Own if streamed else data.DataLoader)(Noisy(), 8, shuffle=True, generator=order)
    shifts, before = {"dim": xai.Transform(lambda x: x * draw(rng))}, order.get_state()
    first = scalars(toys.cnn(), loader, [xai.Calibration()], shifts=shifts)
    assert draw(Noisy.rng) == draw(rng) == draw(make())
    assert torch.equal(order.get_state(), before)
    # The generators have moved on, and the audit sees the same samples.
    same(scalars(toys.cnn(), loader, [xai.Calibration(chunk_size=5)], shifts=shifts), first)


def test_a_sampler_that_counts_its_epochs_is_not_advanced():
    class Counting(data.Sampler):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter(range(len(X)))

    loader = toys.loader(X, Y, sampler=Counting())
    assert scalars(toys.cnn(), loader) and loader.sampler.epoch == 0


class LastState(nn.Module):
    """It reads through any padding, so padding changes its output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.rnn, self.head = nn.Embedding(30, 6), nn.GRU(6, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, input_ids, attention_mask=None):
        return 5 * self.head(self.rnn(self.table(input_ids))[0][:, -1])


class MaskedMean(LastState):
    def forward(self, input_ids, attention_mask):
        real = attention_mask[..., None]
        return 5 * self.head((self.table(input_ids).tanh() * real).sum(1) / real.sum(1))


def texts(count=40):
    rng = np.random.default_rng(0)
    return [(torch.from_numpy(rng.integers(1, 30, 4 + number // 2)), number % 3) for number in range(count)]


def padded(rows):
    return pad_sequence([ids for ids, _ in rows], True), torch.tensor([label for _, label in rows])


def masked(rows):
    ids, labels = padded(rows)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def by_length(rows):
    return masked(sorted(rows, key=lambda row: -len(row[0])))


LOADERS = {
    "one by one": lambda: data.DataLoader(texts(), 1, collate_fn=padded),
    "sorted data": lambda: data.DataLoader(texts(), 6, collate_fn=padded),
    "an ignored mask": lambda: data.DataLoader(texts(), 6, collate_fn=masked),
    "buckets": lambda: data.DataLoader(
        texts(), batch_sampler=np.arange(40).reshape(8, 5).tolist(), collate_fn=padded
    ),
    "a list": lambda: list(data.DataLoader(texts(), 6, collate_fn=padded)),
    "a list with an ignored mask": lambda: list(data.DataLoader(texts(), 6, collate_fn=masked)),
}


def confidences(model, loader, **options):
    found = xai.evaluate(model, loader, [xai.Calibration(**options)], {}).samples.query(
        "stat == 'confidence'"
    )
    return found.set_index("index").value.sort_index()


@pytest.mark.parametrize("kind", LOADERS)
def test_a_model_that_padding_changes_sees_each_sample_as_its_loader_pads_it(kind):
    model, batches = LastState(), LOADERS[kind]()
    ids = [batch["input_ids"] if isinstance(batch, dict) else batch[0] for batch in batches]
    expected = torch.cat([model(own) for own in ids]).softmax(1).amax(1).detach().numpy()
    found = confidences(model, batches, max_samples=25)
    assert len(found) == 25
    assert found.to_numpy() == pytest.approx(expected[found.index], abs=1e-5)


@pytest.mark.parametrize("collate", [masked, by_length])
def test_a_model_that_padding_does_not_change_gets_full_batches_and_its_samples_are_followed(collate):
    model, sizes = MaskedMean(), []
    expected = model(*list(masked(texts()).values())[:2]).softmax(1).amax(1).detach().numpy()
    model.table.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    assert confidences(model, data.DataLoader(texts(), 6, collate_fn=collate)).to_numpy() == pytest.approx(
        expected, abs=1e-5
    )
    assert max(sizes) == 32


def test_twins_line_up_through_a_collate_function_that_sorts():
    cut = [(ids[: len(ids) - 3 * (number % 2)], label) for number, (ids, label) in enumerate(texts())]

    def drift(collate):
        clean, twins = (data.DataLoader(rows, 8, collate_fn=collate) for rows in (texts(), cut))
        return scalars(
            MaskedMean(), clean, [xai.AttributionDrift(["saliency"])], shifts={"cut": xai.Paired(twins)}
        )

    same(drift(by_length), drift(masked))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_images_of_several_sizes_each_beside_its_own_twin(batch_size):
    model, images = toys.cnn(), [toys.images(1, (12 + 4 * (n // 4), 16), seed=n)[0] for n in range(12)]
    twins = [image.flip(2) if n % 2 else image for n, image in enumerate(images)]
    clean, paired = (data.DataLoader([(x, 0) for x in own], batch_size) for own in (images, twins))
    shifts = {
        "flip": xai.Paired(paired),
        "other": xai.Unpaired(toys.image_loader(15)),
        "fog": xai.Corruption("fog"),
    }
    report = xai.evaluate(
        model, clean, xai.default_callbacks(max_samples=15, explainers=["saliency"]), shifts
    )
    iou = report.samples.query("split == 'flip' and stat == 'iou'").sort_values("index").value
    assert (iou == 1).tolist() == [True, False] * 6
    expected = torch.cat([model(image[None]) for image in images]).softmax(1).amax(1).mean().item()
    assert report.scalars()["calibration/id/confidence"] == pytest.approx(expected, abs=1e-5)
    assert report.table().query("split == 'other' and stat == 'confidence'").n.item() == 15


def test_fitting_on_the_training_data_in_a_test_does_not_split_the_data_anew():
    class Splits(L.LightningDataModule):
        def setup(self, stage):
            self.train, self.test = data.random_split(data.TensorDataset(X, Y), [16, 8])

        def train_dataloader(self):
            return data.DataLoader(self.train, 8)

        def test_dataloader(self):
            self.tested = self.test
            return data.DataLoader(self.test, 8)

    module, audit = Splits(), xai.SurrogateFidelity(fit_on="train", shifts={})
    trainer(audit).test(Lit(), module, verbose=False)
    assert module.test is module.tested and audit.report.scalars()


def test_time_first_batches_are_refused_with_advice_that_works():
    class TimeFirst(LastState):
        def forward(self, ids):
            return super().forward(ids.T)

    model, (ids, labels) = TimeFirst(), padded(texts(10))
    with pytest.raises(ValueError, match="time-first"):
        confidences(model, [(ids.T, labels)])
    adapter = xai.Adapter(forward=lambda model, x: model(x.T), unpack=lambda batch: (batch[0].T, batch[1]))
    expected = model(ids.T).softmax(1).amax(1).tolist()
    assert confidences(model, [(ids.T, labels)], adapter=adapter).tolist() == pytest.approx(
        expected, abs=1e-5
    )


def test_an_image_folder_that_lacks_a_class_is_refused_with_advice_that_works():
    write_folders("clean", ["ant", "bee", "cow"])
    write_folders("night", ["ant", "cow"])
    clean, shifted = (ImageFolder(name, ToTensor()) for name in ("clean", "night"))

    def labels():
        shifts = {"night": xai.Unpaired(data.DataLoader(data.Subset(shifted, range(10)), 4))}
        report = xai.evaluate(toys.cnn(), data.DataLoader(clean, 4), [xai.Calibration()], shifts)
        return set(report.samples.query("split == 'night'").label)

    with pytest.raises(ValueError, match="'cow' is number 1 in 'night' and 2"):
        labels()
    shifted.target_transform = lambda n: clean.class_to_idx[shifted.classes[n]]
    assert labels() == {0, 2}
