"""A table whose tails are its shifts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import TensorDataset

from lightning_xai.core.shift import Shift
from lightning_xai.data.base import ShiftDataModule, split_rows
from lightning_xai.data.csv_file import read_table
from lightning_xai.shifts.loaded import Unpaired

MAX_CATEGORIES = 100


class CSVDataModule(ShiftDataModule):
    """Trains on the middle of one column's range, and gives its tails as the shifts "low" and "high".

    Numbers are standardised, gaps take the median, and text becomes one 0/1 column for each value, all by the
    training rows alone. Checkpoints keep this encoding.

    Args:
        path: The CSV file. None fetches California Housing through scikit-learn.
        target: The column to predict.
        split_by: The column whose tails are held out. None keeps all rows clean.
        tails: The share of the rows in each tail.
        task: By default classification for a target of text or of 0 and 1, else regression.
        categorical: Columns to read as text though they look like numbers.
        drop: Columns to leave out, such as identifiers.
        encoding: The file's text encoding.
        decimal: The file's decimal mark, where its numbers do not show it.
        val_fraction: The share of the middle rows that is held out for validation.
        test_fraction: The share of the middle rows that is held out for testing.
        split_seed: Chooses the held-out rows, apart from the training seed.
        batch_size: Rows in a batch.
    """

    def __init__(
        self,
        path: str | None,
        target: str,
        split_by: str | None = None,
        tails: float = 0.1,
        task: Literal["regression", "classification"] | None = None,
        categorical: Sequence[str] = (),
        drop: Sequence[str] = (),
        encoding: str = "utf-8",
        decimal: Literal[".", ","] | None = None,
        val_fraction: float = 0.2,
        test_fraction: float = 0.1,
        split_seed: int = 0,
        batch_size: int = 200,
    ) -> None:
        super().__init__(batch_size, num_workers=0)
        if not 0 < tails < 0.5:
            raise ValueError(f"tails must lie between 0 and 0.5, not {tails}.")
        if task not in (None, "regression", "classification"):
            raise ValueError(f"task must be 'regression' or 'classification', not {task!r}.")
        self.where = path or "California Housing"
        if path:
            self.frame = read_table(
                Path(path).expanduser(), target, split_by, categorical, drop, encoding, decimal
            )
        else:
            self.frame = _california_housing().drop(columns=list(drop))
        self.target = target
        if (unlabelled := self._named(target).isna()).any():
            raise ValueError(
                f"{unlabelled.sum()} row(s) of {self.where} have no {target!r}, first on line "
                f"{unlabelled.idxmax()}. Fill them in or remove them."
            )
        self.rows = self._tails(split_by, tails) if split_by else {}
        middle = self.frame.index.difference([line for tail in self.rows.values() for line in tail])
        parts = split_rows(len(middle), split_seed, val_fraction=val_fraction, test_fraction=test_fraction)
        self.rows |= {
            split: middle[part] for split, part in zip(("train", "val", "test"), parts, strict=True)
        }
        self.holdout = {
            "source": str(Path(path).expanduser().resolve()) if path else self.where,
            "split_by": split_by,
            "tails": tails,
            "fractions": [val_fraction, test_fraction],
            "split_seed": split_seed,
        }
        self.classes = self._classes(task)
        self.columns = {name: self._fit(name) for name in self.frame if name != target}
        self.target_moments = None if self.classes else _moments(self.frame.loc[self.rows["train"], target])

    def _named(self, name: str) -> pd.Series:
        if name not in self.frame:
            raise ValueError(f"{self.where} has no column {name!r}. It has {list(self.frame)}.")
        return self.frame[name]

    def _tails(self, name: str, share: float) -> dict[str, pd.Index]:
        values = self._named(name)
        if values.dtype != float:
            raise ValueError(f"split_by needs a column of numbers, but {name!r} holds text.")
        # Rows that tie with a cut, or have a gap, stay in the middle.
        low, high = values.quantile([share, 1 - share])
        tails = {"low": values.index[values < low], "high": values.index[values > high]}
        if empty := [tail for tail, rows in tails.items() if rows.empty]:
            raise ValueError(
                f"{name!r} has too many equal values for a {empty[0]} tail of {share:.0%}. "
                "Raise `tails`, or split by another column."
            )
        return tails

    def _classes(self, task: str | None) -> list[str] | None:
        values = self.frame[self.target]
        if values.dtype != float and task == "regression":
            raise ValueError(
                f"{self.target!r} holds text, such as {values.iloc[0]!r}, so it cannot be regressed."
            )
        if values.dtype == float and (task == "regression" or not (task or values.isin([0, 1]).all())):
            return None
        classes = [_class_name(value) for value in sorted(values.unique())]
        if not 2 <= len(classes) <= MAX_CATEGORIES:
            raise ValueError(
                f"{self.target!r} has {len(classes)} class(es); 2 to {MAX_CATEGORIES} can be learnt."
            )
        return classes

    def _fit(self, name: str) -> dict[str, Any]:
        values = self.frame.loc[self.rows["train"], name]
        if values.isna().all():
            raise ValueError(f"The column {name!r} is empty in the training rows. List it under `drop`.")
        gaps = self.frame[name].isna().sum()
        if values.dtype == float:
            if gaps:
                rank_zero_info(f"{name!r} has {gaps} gap(s), which take the training rows' median.")
            mean, std = _moments(values.fillna(values.median()))
            return {"median": float(values.median()), "mean": mean, "std": std}
        levels = sorted(values.dropna().unique())
        if len(levels) > min(MAX_CATEGORIES, max(2, len(values) // 2)):
            raise ValueError(
                f"The column {name!r} of {self.where} has {len(levels)} different texts, such as "
                f"{levels[0]!r}: too many to be categories. List it under `drop`, or turn it into numbers."
            )
        if unseen := (~self.frame[name].isin(levels)).sum():
            rank_zero_info(
                f"{name!r} is empty or unseen in training in {unseen} row(s), which get all zeros."
            )
        return {"levels": levels}

    @property
    def feature_names(self) -> list[str]:
        return [
            feature
            for name, column in self.columns.items()
            for feature in (
                [f"{name}={level}" for level in column["levels"]] if "levels" in column else [name]
            )
        ]

    def dataset(self, split: str) -> TensorDataset:
        features = []
        for name, column in self.columns.items():
            values = self._named(name).loc[self.rows[split]]
            if ("levels" in column) == (values.dtype == float):
                raise ValueError(f"{name!r} held {'text' if 'levels' in column else 'numbers'} in training.")
            if "levels" in column:
                features += [values == level for level in column["levels"]]
            else:
                features.append((values.fillna(column["median"]) - column["mean"]) / column["std"])
        inputs = torch.tensor(np.column_stack(features), dtype=torch.float32)
        targets = self.frame.loc[self.rows[split], self.target]
        if not self.classes:
            return TensorDataset(inputs, torch.tensor(targets.to_numpy(), dtype=torch.float32))
        labels = pd.Index(self.classes).get_indexer(targets.map(_class_name))
        if (labels < 0).any():
            raise ValueError(
                f"The model has no class {targets.iloc[labels.argmin()]!r}; it has {self.classes}."
            )
        return TensorDataset(inputs, torch.tensor(labels, dtype=torch.long))

    @property
    def shifts(self) -> dict[str, Shift]:
        return {
            tail: Unpaired(self.loader(self.dataset(tail))) for tail in ("low", "high") if tail in self.rows
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"columns": self.columns, "classes": self.classes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.columns, self.classes = state_dict["columns"], state_dict["classes"]


def _class_name(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.15g}"


def _moments(values: pd.Series) -> tuple[float, float]:
    return float(values.mean()), float(values.std(ddof=0)) if values.nunique() > 1 else 1.0


def _california_housing() -> pd.DataFrame:
    from sklearn.datasets import fetch_california_housing, get_data_home  # Slow to import.

    try:
        return fetch_california_housing(as_frame=True).frame
    except OSError as error:
        raise FileNotFoundError(
            f"California Housing is not in {get_data_home()}, and the download failed ({error}). "
            "Run online, or give a CSV file as `path`."
        ) from error
