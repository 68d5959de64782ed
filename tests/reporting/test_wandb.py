import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning.loggers
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.cli.report import main
from lightning_xai.reporting import wandb_run
from lightning_xai.reporting.loggers import log_end, log_pass
from lightning_xai.reporting.report import Report
from tests.support.report_samples import MARKUP, make_report

STEP = "trainer/global_step"


def isolate(patch, home):
    """Keep W&B away from the login, settings and cache of whoever runs the tests."""
    wandb.teardown()
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        patch.setenv(name, str(home / name.lower()))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_ENTITY", "WANDB_PROJECT"):
        patch.delenv(name, raising=False)


def run_offline(folder, logger, report, stage, passes):
    """Log as a fit would, and read the run back from its file."""
    report.about["stage"] = stage
    for count in range(1, passes + 1):
        logger.log_metrics({f"{stage}_{key}": value for key, value in report.scalars().items()}, 10 * count)
        log_pass([logger], report, stage=stage, step=10 * count, count=count)
    saved = folder / "xai" / stage
    report.save(saved)
    report.to_html(saved / "report.html")
    log_end([logger], report, stage=stage, step=10 * passes, count=passes, folder=saved)
    return read_back(folder, logger)


def read_back(folder, logger):
    files = Path(logger.experiment.dir)
    wandb.finish()
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", *files.parent.glob("*.wandb")]
    records = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    history = [record["history"]["item"] for record in records if "history" in record]
    return SimpleNamespace(folder=str(folder), files=files, records=records, history=history)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, root)
        logger = WandbLogger(project="shift", id="image", save_dir=root)
        image = run_offline(root / "image", logger, make_report(), "val", 3)
        logger = pytorch_lightning.loggers.WandbLogger(project="shift", id="text", save_dir=root, prefix="p")
        text = run_offline(root / "text", logger, make_report("text", model="Words"), "test", 1)
        wandb.teardown()
    return SimpleNamespace(image=image, text=text)


def logged(run, key):
    return {row[STEP]: row[key] for row in run.history if key in row}


def table_of(run, key):
    (path,) = logged(run, f"{key}.path").values()
    content = json.loads((run.files / path).read_text("utf-8"))
    return pd.DataFrame(content["data"], columns=content["columns"])


def test_figures_and_tables_share_the_scalars_steps(runs):
    assert list(logged(runs.image, "val_overlap/id/saliency/iou")) == [10, 20, 30]
    for name in ("lines", "ladder", "mean", "gallery", "worst"):
        assert [row[STEP] for row in runs.image.history if f"val_overlap/{name}._type" in row] == [10, 20, 30]
    assert list(logged(runs.image, "val_overlap/samples.path")) == [30]


class Tiny(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("val_loss", self.training_step(batch, _))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_fit_and_its_resumption_log_media_at_the_steps_of_their_scalars(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.rand(12, 3, 8, 8), torch.arange(12) % 3), batch_size=4)
    shifts, steps = {"noise": xai.Corruption("gaussian_noise", 3)}, []
    for epochs, checkpoint in ((2, None), (3, "last.ckpt")):
        logger = WandbLogger(save_dir=tmp_path)
        audits = [
            xai.AttributionDrift(explainers=["saliency"], shifts=shifts),
            xai.Calibration(shifts=shifts),
        ]
        trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, logger=logger, callbacks=audits)
        trainer.fit(Tiny(), loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        run = read_back(tmp_path, logger)
        scalars = list(logged(run, "val_loss"))
        for key in ("drift/noise/saliency/iou", "drift/gallery.count", "calibration/reliability.path"):
            assert list(logged(run, f"val_{key}")) == scalars
        assert list(logged(run, "val_drift/samples.path")) == scalars[-1:]
        steps += scalars
    wandb.teardown()
    assert steps == [2, 5, 8]


def test_pictures_show_something_and_stay_in_the_run(runs):
    paths = [path for row in runs.image.history for key, path in row.items() if str(path).endswith(".png")]
    paths += logged(runs.image, "val_overlap/gallery.filenames")[30]
    assert len(paths) == 3 * 4 + 4
    for path in paths:
        assert (
            (runs.image.files / path).resolve().is_relative_to(runs.image.files / "media/images/val_overlap")
        )
        pixels = np.asarray(Image.open(runs.image.files / path), dtype=float)
        assert pixels.mean() > 100
        assert np.ptp(pixels, axis=-1).max() > 100  # Something has colour.
    assert np.asarray(Image.open(runs.image.files / paths[-1]))[3, 3].tolist() == [
        0,
        0,
        255,
    ]  # The sample's own.
    assert f"prediction {MARKUP}; iou 0.25" in logged(runs.image, "val_overlap/gallery.captions")[30][0]


def test_text_examples_are_a_page_with_escaped_words(runs):
    page = (runs.text.files / logged(runs.text, "p-test_overlap/gallery.path")[10]).read_text("utf-8")
    assert ">film<" in page
    assert "clean (failed check)" in page
    assert MARKUP not in page


def test_tables_name_classes_and_mark_failed_explainers(runs):
    samples = table_of(runs.image, "val_overlap/samples")
    assert list(samples.columns[-2:]) == ["saliency/iou", "broken/iou (failed check)"]
    assert len(samples) == 16
    assert samples.iloc[7].tolist() == ["noise", 3, "007", MARKUP, 0.2, 0.2]
    stats = table_of(runs.image, "val_report/stats")
    assert set(stats[stats["failed_sanity"]]["explainer"]) == {"broken"}
    assert "fog_3" in set(stats["split"])


def test_a_long_table_keeps_some_of_every_split(monkeypatch):
    monkeypatch.setattr(wandb_run, "MOST_ROWS", 9)
    report = make_report()
    assert wandb_run._wide(report.samples, report)["split"].value_counts().tolist() == [2] * 4


def test_settings_are_in_the_config_and_the_artifact_loads(runs, tmp_path):
    updates = [record["config"]["update"] for record in runs.image.records if "config" in record]
    assert updates[-1]["xai"]["overlap"]["top"] == 0.2
    artifacts = [record["artifact"] for record in runs.image.records if "artifact" in record]
    (artifact,) = [artifact for artifact in artifacts if artifact["type"] == "xai-report"]
    for entry in artifact["manifest"]["contents"]:
        (tmp_path / entry["path"]).write_bytes(Path(entry["local_path"]).read_bytes())
    assert Report.load(tmp_path).scalars() == make_report().scalars()
    assert (tmp_path / "report.html").exists()


def test_tensorboard_gets_figures_nine_times_in_200_passes_and_csv_nothing(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = pytorch_lightning.loggers.TensorBoardLogger(tmp_path / "board")
    loggers, report = [board, CSVLogger(tmp_path / "csv")], make_report()
    del report.sections[0].curves[1:], report.sections[0].grids[:]
    for count in range(1, 201):
        log_pass(loggers, report, stage="val", step=count, count=count)
    log_end(loggers, report, stage="val", step=200, count=200, folder=tmp_path)
    board.finalize("success")
    found = events.EventAccumulator(board.log_dir, {"images": 0}).Reload()
    assert found.Tags()["images"] == ["val_overlap/lines", "val_overlap/gallery", "val_overlap/worst"]
    images = found.Images("val_overlap/lines")
    assert [image.step for image in images] == [1, 2, 4, 8, 16, 32, 64, 128, 200]
    assert np.asarray(Image.open(io.BytesIO(images[0].encoded_image_string))).std() > 10
    assert not (tmp_path / "csv").exists()


class Service(BaseHTTPRequestHandler):
    """Answers the GraphQL calls that saving a W&B Report makes."""

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(call)
        query, sent = call["query"], call.get("variables") or {}
        if "upsertView" in query:
            project = {"name": sent["projectName"], "entityName": sent["entityName"]}
            data = {"upsertView": {"view": {**sent, "id": "VIEW", "project": project}}}
        elif "ProjectInternalId" in query:
            data = {"project": {"id": "1", "internalId": "1"} if self.server.has_project else None}
        elif "GetProjects" in query:
            data = {
                "models": {
                    "pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False},
                    "edges": [],
                }
            }
        elif "CreateProject" in query:
            data = {"upsertModel": {"project": {"name": "shift"}, "model": {"name": "shift"}}}
        else:
            data = {"viewer": {"id": "1", "entity": "team", "username": "team"}}
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def service(runs, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.calls, server.has_project = [], True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        yield server
        wandb.teardown()
        server.shutdown()


def test_every_panel_of_the_wandb_report_shows_a_logged_key(runs, service, capsys):
    main([runs.image.folder, runs.text.folder, "--wandb"])
    assert "/team/shift/reports/" in capsys.readouterr().out
    (sent,) = [call["variables"] for call in service.calls if "upsertView" in call["query"]]
    blocks = json.loads(sent["spec"])["blocks"]
    assert [block["children"][0]["text"] for block in blocks if block["type"] == "heading"] == [
        "Overlap of maps"
    ]
    assert "iou: Higher is steadier." in sent["spec"]
    assert "Ladder: Darker is higher." in sent["spec"]
    assert "val, iou, broken (failed check)" in sent["spec"]

    (grid,) = [block["metadata"] for block in blocks if block["type"] == "panel-grid"]
    for runset, name, run in zip(grid["runSets"], ("Net", "Words"), ("image", "text"), strict=True):
        assert runset["name"] == name
        assert f'"value": ["{run}"]' in json.dumps(runset["filters"])
    known = {key.removesuffix("._type") for run in vars(runs).values() for row in run.history for key in row}
    panels = grid["panelBankSectionConfig"]["panels"]
    assert {panel["viewType"] for panel in panels} == {"Run History Line Plot", "Bar Chart", "Media Browser"}
    for config in (panel["config"] for panel in panels):
        assert set(config.get("metrics") or config["mediaKeys"]) | {config.get("xAxis", STEP)} <= known


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("WANDB_MODE", "offline", "offline mode.*wandb sync"),
        ("WANDB_API_KEY", None, "not logged in.*wandb login"),
    ],
)
def test_offline_or_logged_out_nothing_is_sent(variable, value, advice, runs, service, monkeypatch):
    monkeypatch.setenv(variable, value) if value else monkeypatch.delenv(variable)
    with pytest.raises(SystemExit, match=advice):
        main([runs.image.folder, "--wandb"])
    assert service.calls == []
    assert Path("comparison/comparison.html").exists()


def test_runs_that_wandb_does_not_have_are_named(runs, service):
    make_report().save("local")
    with pytest.raises(SystemExit, match="local was not logged to W&B"):
        main([runs.image.folder, "local", "--wandb"])
    assert service.calls == []
    service.has_project = False
    with pytest.raises(SystemExit, match=r"(?s)team/shift.*wandb sync"):
        main([runs.image.folder, "--wandb"])
