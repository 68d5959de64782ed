import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torchvision import datasets

from lightning_xai import Corruption, Novel, Paired, corruption_ladder
from lightning_xai.data.cifar10 import CIFAR10DataModule
from lightning_xai.data.digits import DigitsDataModule
from tests.support.files import pictures, write_parquet, write_small_copy

pytestmark = pytest.mark.filterwarnings("ignore:.*images, not")


@pytest.fixture
def root(tmp_path):
    return write_small_copy(tmp_path / "data")


def to_bytes(inputs):
    pixels = inputs.permute(1, 2, 0) * torch.tensor(CIFAR10DataModule.std) + torch.tensor(
        CIFAR10DataModule.mean
    )
    return (255 * pixels).round().byte().numpy()


def test_the_real_files_give_the_published_rows(data_root):
    data = CIFAR10DataModule(data_root, download=False)
    inputs, label = data.dataset("test")[0]
    assert (to_bytes(inputs)[0, 0].tolist(), data.classes[label]) == ([158, 112, 49], "cat")
    assert [len(data.dataset(split)) for split in ("train", "val", "test")] == [45_000, 5_000, 10_000]


def test_validation_is_held_out_of_training_whatever_the_training_seed(root):
    data = CIFAR10DataModule(root, download=False)
    train, val = data.dataset("train"), data.dataset("val")
    assert sorted(train.keys + val.keys) == list(range(40))
    torch.manual_seed(5)
    assert CIFAR10DataModule(root, download=False).dataset("val").keys == val.keys
    assert np.array_equal(
        to_bytes(val[0][0]), np.concatenate([pictures(20, 1), pictures(20, 2)])[val.keys[0]]
    )
    assert not torch.equal(train[0][0], train[0][0])


def test_shifts_have_their_kinds(root):
    shifts = CIFAR10DataModule(root, download=False, corruptions=["jpeg_compression_2"]).shifts
    assert shifts["jpeg_compression_2"] == Corruption("jpeg_compression", 2)
    assert [type(shift) for shift in shifts.values()] == [Corruption, Novel, Novel]
    assert np.array_equal(to_bytes(shifts["svhn"].loader.dataset[1][0]), pictures(20, 4)[1])
    assert CIFAR10DataModule(root, download=False, ladder=True, novel=[]).shifts == corruption_ladder()


def test_the_official_archives_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # The checksums of the real ones.
    folder = tmp_path / datasets.CIFAR10.base_folder
    folder.mkdir()
    batch = {"data": pictures(4).transpose(0, 3, 1, 2).reshape(4, -1), "labels": [3, 1, 4, 1]}
    (folder / "test_batch").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    inputs, label = CIFAR10DataModule(tmp_path, download=False).dataset("test")[2]
    assert np.array_equal(to_bytes(inputs), pictures(4)[2])
    assert label == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: shutil.rmtree(root), "neither Parquet files .*cifar10.* `root`"),
        (lambda root: shutil.rmtree(root / "svhn"), "take 'svhn' out of `novel`"),
        (lambda root: (root / "cifar10/test.parquet").unlink(), r"No file matches .*test\*"),
        (lambda root: (root / "cifar10/test.parquet").write_bytes(b"PAR1 cut"), "test.parquet is truncated"),
        (lambda root: (root / "svhn/test.parquet").write_bytes(b""), "test.parquet is truncated"),
        (lambda root: write_parquet(root / "svhn/test.parquet", pictures(1)), "needs the columns 'image'"),
        (
            lambda root: pq.write_table(pq.read_table(file := root / "cifar10/test.parquet")[:0], file),
            "has no rows",
        ),
    ],
)
def test_bad_data_is_refused_at_setup_with_its_path(root, spoil, message):
    spoil(root)
    with pytest.raises((FileNotFoundError, ValueError), match=message) as error:
        CIFAR10DataModule(root, download=False).setup("test")
    assert str(root) in str(error.value)


@pytest.fixture
def corrupted(root):
    np.save(root / "fog.npy", pictures(100, 9))
    np.save(root / "labels.npy", np.arange(100, dtype=np.uint8) % 10)
    return CIFAR10DataModule(root, download=False, corruptions=["fog_4"], cifar10_c=root, novel=[])


def test_cifar10_c_files_are_twins_of_the_test_set_only(corrupted):
    assert corrupted.shifts == {"fog_4": Corruption("fog", 4)}
    corrupted.trainer = SimpleNamespace(
        testing=True, num_devices=1, strategy=SimpleNamespace(root_device=torch.device("cpu"))
    )
    shift = corrupted.shifts["fog_4"]
    twins = shift.loader.dataset
    assert (type(shift), shift.rung, len(twins), twins[7][1]) == (Paired, ("fog", 4), 20, 7)
    assert isinstance(twins.read.pixels, np.memmap)
    copy = pickle.dumps(twins)
    assert len(copy) < 5_000
    assert np.array_equal(to_bytes(pickle.loads(copy)[7][0]), pictures(100, 9)[3 * 20 + 7])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: np.save(root / "labels.npy", np.zeros(100)), "do not line up"),
        (lambda root: np.save(root / "fog.npy", pictures(20)), "does not line up"),
        (lambda root: (root / "fog.npy").write_bytes((root / "fog.npy").read_bytes()[:999]), "truncated"),
        (lambda root: (root / "fog.npy").unlink(), "No file .*fog.npy"),
    ],
)
def test_bad_cifar10_c_files_are_refused(corrupted, root, spoil, message):
    spoil(root)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        corrupted.official_corruptions(root)


def test_the_demo_holds_out_whole_classes():
    data = DigitsDataModule()
    parts = [data.dataset(split).tensors for split in ("train", "val", "test")]
    novel = data.shifts["unseen_digits"].loader.dataset.tensors
    assert all(set(labels.tolist()) == set(range(7)) for _, labels in parts)
    assert set(novel[1].tolist()) == {7, 8, 9}
    images = torch.cat([images for images, _ in [*parts, novel]])
    assert (len(images.unique(dim=0)), images.min(), images.max()) == (1797, 0, 1)
