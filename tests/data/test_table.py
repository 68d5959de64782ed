from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_xai import Unpaired
from lightning_xai.data.csv_file import read_table
from lightning_xai.data.table import CSVDataModule
from lightning_xai.models.mlp import MLPClassifier, MLPRegressor
from tests.support.files import houses

CLEAN = "size,town,price\n1.5,Köln,10\n,New York,20.25\n-3e2,Köln,30\n"


def read(text, saved_as="utf-8", **options):
    Path("table.csv").write_bytes(text.encode(saved_as))
    return read_table(Path("table.csv"), "price", **options).reset_index(drop=True)


def module(frame, target="price", **options):
    frame.to_csv("houses.csv", index=False)
    return CSVDataModule("houses.csv", target, **{"split_by": "income", "batch_size": 32, **options})


def trainer(epochs=1):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", max_epochs=epochs, check_val_every_n_epoch=epochs, **quiet)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , "), {}),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), {}),
        (CLEAN.replace("price", "PRICE").replace("New ", "New\u00a0"), {}),
        ("Prices, 2024\n\n" + CLEAN + ",,\n\n", {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("\n,", "\nN/A,").replace("-3", "\u22123"), {}),
        (",size,town,price\n0,1.5,Köln,10\n1,,New York,20.25\n2,-3e2,Köln,30\n", {}),
        (CLEAN, {"saved_as": "utf-16", "encoding": "utf-16"}),
    ],
)
def test_files_as_people_save_them(text, options):
    expected = {"size": [1.5, np.nan, -300], "town": ["Köln", "New York", "Köln"], "price": [10, 20.25, 30]}
    pd.testing.assert_frame_equal(read(text, **options), pd.DataFrame(expected), check_dtype=False)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("size;price\n1,500;2\n", {}, "Line 2 .* '1,500' .* decimal=','"),
        ('price,town\n1,"Bonn\n2,Ulm\n3,Kiel\n', {}, "Line 2 .* opens a quote"),
        (CLEAN.replace(",30", ',"1,030"'), {}, "Line 4 .* '1,030'"),
        (CLEAN.replace(",30", ",thirty"), {}, "Line 4 .* 'thirty' in the column 'price'"),
        (CLEAN.replace(",30", ",inf"), {}, "Line 4 .* 'inf'"),
        ("size,price\n1,$5\n2,$6\n", {}, r"Line 2 .* '\$5'"),
        ("size,price\n1 kg,5\n2 kg,6\n", {}, "Line 2 .* '1 kg'"),
        (CLEAN + "4,Bonn\n", {}, "Line 5 .* 2 cell"),
        (CLEAN + "4,Bonn, Germany,5\n", {}, "Line 5 .* 4 cell"),
        (CLEAN + "Total,,60.25\n", {}, "Line 5 .* totals"),
        (CLEAN.replace("town", "size"), {}, "Column 2 .* a name of its own"),
        (CLEAN.replace("price", "cost"), {}, "starts with 'size,town,cost'"),
        (CLEAN, {"saved_as": "cp1252"}, "`encoding`"),
        (CLEAN, {"drop": ["city"]}, "no column 'city'"),
        ("size,price\n", {}, "no rows"),
        ("", {}, "No header"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5),
    st.sampled_from(";\t|"),
)
def test_numbers_survive_any_separator_and_decimal_mark(values, separator):
    text = pd.DataFrame({"a": values, "price": 1}).to_csv(sep=separator, decimal=",", index=False)
    assert read(text, decimal=",")["a"].tolist() == values


def test_every_row_lands_in_one_split_and_the_tails_are_the_extremes():
    data = module(houses())
    assert sorted(line for rows in data.rows.values() for line in rows) == list(range(2, 202))
    assert sorted(data.frame.income[data.rows["low"]]) == [i / 10 for i in range(20)]
    assert sorted(data.frame.income[data.rows["high"]]) == [i / 10 for i in range(180, 200)]
    assert {name: type(shift) for name, shift in data.shifts.items()} == {"low": Unpaired, "high": Unpaired}


def test_the_encoding_is_scikit_learns_on_the_training_rows_alone():
    frame = houses()
    data = module(frame)
    assert data.feature_names == ["income", "rooms", "town=east", "town=west"]
    numbers = frame[["income", "rooms"]]
    oracle = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    oracle.fit(numbers.loc[data.rows["train"] - 2])
    expected = oracle.transform(numbers.loc[data.rows["high"] - 2])
    np.testing.assert_allclose(data.dataset("high").tensors[0][:, :2], expected, atol=1e-6)

    frame.loc[frame.index.difference(data.rows["train"] - 2), ["rooms", "town", "price"]] = [1e6, "north", 0]
    changed = module(frame)
    assert (changed.columns, changed.target_moments) == (data.columns, data.target_moments)
    assert not changed.dataset("val").tensors[0][:, 2:].any()


def test_a_regressor_learns_in_the_target_units_and_its_checkpoint_keeps_the_encoding():
    L.seed_everything(0, verbose=False)
    data, fit = module(houses()), trainer(12)
    fit.fit(MLPRegressor(lr=0.01), data)
    path = fit.checkpoint_callback.best_model_path
    inputs, prices = data.dataset("test").tensors
    assert (MLPRegressor.load_from_checkpoint(path)(inputs) - prices).square().mean() < 0.01 * prices.var()

    reordered = module(houses().iloc[:, ::-1], split_seed=1)
    with pytest.warns(UserWarning, match="may include training samples"):
        trainer().test(MLPRegressor(), reordered, ckpt_path=path, verbose=False)
    assert torch.equal(reordered.dataset("low").tensors[0], data.dataset("low").tensors[0])


def test_targets_of_text_are_classes():
    L.seed_everything(0, verbose=False)
    data, model = module(houses(), "town"), MLPClassifier(lr=0.05)
    assert data.classes == ["east", "west"]
    with pytest.raises(ValueError, match="MLPClassifier"):
        trainer().fit(MLPRegressor(), data)
    trainer(15).fit(model, data)
    assert trainer().test(model, data, verbose=False)[0]["test_accuracy"] > 0.9
    graded = houses().assign(price=np.arange(200) % 3 * 5)
    assert module(graded).classes is None
    assert module(graded, task="classification").classes == ["0", "5", "10"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": "rooms"}, "23 row.* no 'rooms', first on line 2"),
        ({}, {"split_by": "town"}, "holds text"),
        ({}, {"split_by": "wage"}, "no column 'wage'"),
        ({"income": 1}, {}, "too many equal values"),
        ({"name": [f"house {i}" for i in range(200)]}, {}, "'name' .* `drop`"),
        ({"notes": None}, {}, "'notes' is empty"),
    ],
)
def test_unusable_columns_are_named(change, options, message):
    with pytest.raises(ValueError, match=message):
        module(houses().assign(**change), **options)


def test_the_messy_housing_file_loses_no_row(data_root):
    data = CSVDataModule(data_root / "california_housing_messy.csv", "median_house_value", "median_income")
    inputs = torch.cat([data.dataset(split).tensors[0] for split in data.rows])
    assert inputs.shape == (20_640, len(data.feature_names))
    assert inputs.isfinite().all()
    assert "ocean_proximity=<1H OCEAN" in data.feature_names
