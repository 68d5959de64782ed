import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image


def pictures(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)


def write_parquet(file, pixels, columns=("img", "label")):
    encoded = []
    for picture in pixels:
        Image.fromarray(picture).save(buffer := io.BytesIO(), "png")
        encoded.append({"bytes": buffer.getvalue(), "path": ""})
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table([encoded, np.arange(len(pixels)) % 10], names=columns), file)


def write_small_copy(root, count=20):
    write_parquet(root / "cifar10/train-00000.parquet", pictures(count, 1))
    write_parquet(root / "cifar10/train-00001.parquet", pictures(count, 2))
    write_parquet(root / "cifar10/test.parquet", pictures(count))
    write_parquet(root / "cifar100/test.parquet", pictures(count, 3), ("img", "fine_label"))
    write_parquet(root / "svhn/test.parquet", pictures(count, 4), ("image", "label"))
    return root


@pytest.fixture
def root(tmp_path):
    return write_small_copy(tmp_path / "data")


def write_folders(root, classes, count=5, suffix=".png"):
    random = np.random.default_rng(0)
    for name in classes:
        (Path(root) / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 256, (20, 24, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path(root) / name / f"{index}{suffix}")


def houses(count=200):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"income": random.permutation(count) / 10, "rooms": random.normal(5, 2, count)})
    frame["town"] = random.choice(["east", "west"], count)
    frame["price"] = 200_000 + 9_000 * frame.income + 40_000 * (frame.town == "west")
    frame.loc[::9, "rooms"] = np.nan
    return frame
