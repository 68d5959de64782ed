"""The California Housing table of "Faithful to What?", from the shipped config over five seeds.

python benchmarks/california.py [--csv california_housing.csv] [--runs runs/california]
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, root_mean_squared_error

import lightning_xai as xai
from lightning_xai.cli import main as command

STATS = {"linearity": "Linearity", "rmse_model": "RMSE f", "rmse_surrogate": "RMSE g"}
ROWS = {
    "train": "Middle, training rows",
    "id": "Middle, held out",
    "low": "Lowest 10%",
    "high": "Highest 10%",
}
PUBLISHED = {"train": (0.651, 0.519, 0.718), "low": (0.289, 0.548, 0.676), "high": (0.675, 0.927, 0.841)}


def measure(csv, runs, seed):
    checkpoint = runs / f"seed-{seed}" / "checkpoints" / "best.ckpt"
    if not (runs / f"seed-{seed}" / "xai" / "test").exists():
        options = {
            "seed_everything": seed,
            "data.split_seed": seed,
            "data.path": csv or "null",
            "trainer.default_root_dir": runs,
            "trainer.logger": "false",
            "trainer.enable_progress_bar": "false",
            "audit.every_n_epochs": 1000,
            "run_name": f"seed-{seed}",
            "ckpt_path": "last",
        }
        command(
            ["fit", "--config=california_housing", *(f"--{key}={value}" for key, value in options.items())]
        )
    data = xai.CSVDataModule(csv, "MedHouseVal", "MedInc", split_seed=seed)
    model = xai.MLPRegressor.load_from_checkpoint(checkpoint).requires_grad_(False)
    audit = xai.SurrogateFidelity(fit_on=data.loader(data.dataset("train")), max_samples=len(data.frame))
    audited = xai.evaluate(model, data.test_dataloader(), [audit], shifts=data.shifts).table()
    return pd.concat([audited.assign(surrogate="audit"), as_published(model, data).assign(surrogate="paper")])


def as_published(model, data):
    """The paper's fixed ridge. It also scores the rows that it was fitted to, which the audit never does."""
    train, _ = data.dataset("train").tensors
    ridge = Ridge(alpha=0.01).fit(train, model(train))
    rows = []
    for split in ROWS:
        inputs, targets = data.dataset("test" if split == "id" else split).tensors
        f, g = model(inputs), ridge.predict(inputs)
        values = r2_score(f, g), root_mean_squared_error(targets, f), root_mean_squared_error(targets, g)
        rows += [(split, stat, value) for stat, value in zip(STATS, values, strict=True)]
    return pd.DataFrame(rows, columns=["split", "stat", "value"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--csv", help="the data as a CSV file; by default scikit-learn fetches it")
    parser.add_argument("--runs", type=Path, default=Path("runs/california"))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    results = pd.concat(measure(args.csv, args.runs, seed) for seed in range(args.seeds))
    summary = results.groupby(["surrogate", "split", "stat"])["value"].agg(["mean", "std"])
    print("| Surrogate | Rows |", " | ".join(STATS.values()), "| Published |\n|" + " --- |" * 6)
    for surrogate, split in product(("audit", "paper"), ROWS):
        if (surrogate, split) != ("audit", "train"):
            cells = ["{:.3f} ({:.3f})".format(*summary.loc[surrogate, split, stat]) for stat in STATS]
            published = " / ".join(map(str, PUBLISHED.get(split, ())))
            print("|", " | ".join([surrogate, ROWS[split], *cells, published]), "|")


if __name__ == "__main__":
    main()
