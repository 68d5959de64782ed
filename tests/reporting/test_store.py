import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_xai.core.shapes import Section, Stat
from lightning_xai.reporting.report import TABLE_COLUMNS, Report
from tests.support.report_samples import make_report


def assert_same(loaded, report):
    assert (loaded.sections, loaded.about) == (report.sections, report.about)
    assert (loaded.notes, loaded.history) == (report.notes, report.history)
    pd.testing.assert_frame_equal(loaded.samples, report.samples, check_index_type=False)


@pytest.mark.parametrize("kind", ["image", "text", "table"])
def test_every_shape_survives_saving(kind, tmp_path):
    make_report(kind).save(tmp_path)
    assert_same(Report.load(tmp_path), make_report(kind))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.text() | st.sampled_from(["007", "NaN", "null", "1e3"]), st.floats(allow_nan=False))
def test_any_name_stays_text_and_any_value_exact(name, value):
    report = Report([Section(name, name, "", {}, {}, stats=[Stat(name, name, name, value)])])
    report.samples.loc[0] = [name, name, 0, 0, 0, name, name, value]
    report.save("saved")
    loaded = Report.load("saved")
    assert loaded.sections == report.sections
    assert loaded.samples.loc[0, ["split", "value"]].tolist() == [name, value]


def test_hyperparameters_that_json_lacks_do_not_stop_a_save(tmp_path):
    Report(about={"hyperparameters": {"lr": np.float32(0.5), "root": Path("a"), "w": np.ones(2)}}).save(
        tmp_path
    )
    assert Report.load(tmp_path).about["hyperparameters"] == {"lr": 0.5, "root": "a", "w": [1, 1]}


@pytest.mark.parametrize("survives", [0, 1])
def test_a_save_stopped_at_either_file_leaves_the_last_report(survives, tmp_path, monkeypatch):
    make_report().save(tmp_path)
    writes = iter(range(2))

    def stop(_):
        if next(writes) == survives:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", stop)
        make_report(shift=0.3).save(tmp_path)
    assert_same(Report.load(tmp_path), make_report())

    (tmp_path / "samples-of-mine.parquet").touch()
    make_report(shift=0.5).save(tmp_path)
    assert_same(Report.load(tmp_path), make_report(shift=0.5))
    assert len(list(tmp_path.iterdir())) == 3  # Ours from before are gone, and the user's file is not.


def test_a_run_folder_gives_its_test_report_first(tmp_path):
    with pytest.raises(FileNotFoundError, match="xai/test or xai/val"):
        Report.load(tmp_path)
    for stage in ("val", "test"):
        make_report(model=stage).save(tmp_path / "xai" / stage)
        assert Report.load(tmp_path).about["model"] == stage
    assert Report.load(tmp_path / "xai/val/report.json").about["model"] == "val"


def test_a_resumed_run_gives_its_latest_whole_report(tmp_path):
    for name in ("val", "val-2", "val-10", "value"):
        make_report(model=name).save(tmp_path / "xai" / name)
    (tmp_path / "xai/val-11").mkdir()
    assert Report.load(tmp_path).about["model"] == "val-10"


def test_a_report_stored_in_format_1_still_reads():
    report = Report.load(Path(__file__).parents[1] / "stored/format_1")
    assert report.scalars()["overlap/noise/saliency/iou"] == 0.2
    assert report.failed() == {"broken": "Its maps ignore the weights"}
    assert report.samples.shape == (32, 8)
    report.to_html("report.html")
    assert "Trend over training" in Path("report.html").read_text("utf-8")


def edit(change):
    def damage(index, _samples):
        content = json.loads(index.read_text())
        change(content)
        index.write_text(json.dumps(content))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, _: index.write_bytes(index.read_bytes()[:200]), "damaged: it is not valid JSON"),
        (lambda index, _: index.write_bytes(b"\x80\x04\xff"), "damaged: it is not valid JSON"),
        (lambda index, _: index.write_text("[]"), "damaged: it has no format version"),
        (lambda _, samples: samples.unlink(), "damaged: its file samples-.* is missing"),
        (lambda _, samples: samples.write_bytes(samples.read_bytes()[:-9]), "cut short or changed"),
        (edit(lambda c: c.update(samples="../other.parquet")), "damaged"),
        (edit(lambda c: c.pop("sections")), "'sections' is missing or malformed"),
        (
            edit(lambda c: c["sections"][0]["stats"][0].update(value="high")),
            "'sections' is missing or malformed",
        ),
        (edit(lambda c: c.update(format_version=99, sections=None)), "version 99, newer .* Upgrade"),
    ],
)
def test_damaged_and_newer_files_are_named(damage, message, tmp_path):
    make_report().save(tmp_path)
    damage(tmp_path / "report.json", next(tmp_path.glob("*.parquet")))
    with pytest.raises(ValueError, match=message) as error:
        Report.load(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_the_table_gains_a_column_only_for_failed_explainers():
    assert list(make_report(failed=False).table().columns) == TABLE_COLUMNS
    table = make_report().table()
    assert table["failed_sanity"].equals(table["explainer"] == "broken")


def test_saving_and_printing_import_no_drawing_library():
    code = (
        "import sys; from lightning_xai.reporting.report import Report; Report().save('r'); str(Report());"
        "print([name for name in ('matplotlib', 'jinja2', 'wandb') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
