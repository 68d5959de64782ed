import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

import lightning_xai as xai
from lightning_xai.cli import main, runner
from lightning_xai.cli.shipped import shipped_configs
from tests.support.files import houses, write_folders, write_small_copy

pytestmark = pytest.mark.filterwarnings("ignore:.*images, not")

QUICK = "--trainer.max_epochs 1 --trainer.accelerator cpu --trainer.enable_progress_bar false"
NO_LOGGER = "--trainer.logger false"
CIFAR = "--data.root data --data.download false --data.batch_size 8 --audit.max_samples 2"
FEW = f"{CIFAR} --data.corruptions [contrast_3] --data.novel [svhn] --trainer.limit_train_batches 1"
TINY_VIT = "--model.width 8 --model.depth 1 --model.heads 2 --model.mlp_width 8"
# A run that does little but keep its folder.
BARE = """
model: {class_path: lightning_xai.models.convnet.ConvNet, init_args: {num_classes: 7, channels: 1, width: 2}}
data: {class_path: lightning_xai.DigitsDataModule, init_args: {corruptions: []}}
audit: {max_samples: 20}
trainer:
  max_epochs: 1
  accelerator: cpu
  limit_train_batches: 2
  enable_progress_bar: false
  callbacks:
    - lightning_xai.Calibration
    - class_path: ModelCheckpoint
      init_args: {filename: last, enable_version_counter: false}
"""
COMMANDS = {
    "demo": "fit --audit.max_samples 4 --data.corruptions [contrast_2]",
    "resnet18_cifar10": f"fit {FEW} --data.corruptions []",
    "vit_cifar10": f"fit {FEW} {TINY_VIT}",
    "vit_compact_cifar10": f"fit {FEW} {TINY_VIT}",
    "cifar10_ladder": f"test {CIFAR} --model lightning_xai.models.convnet.ConvNet",
    "cifar10_study": f"test {FEW} --model lightning_xai.ViT {TINY_VIT}",
    "image_folders": "fit --data.root photos --data.shifted.night night --data.image_size 32 "
    "--model.name test_resnet --model.pretrained false --audit.max_samples 2",
    "california_housing": "fit --data.path houses.csv --data.target price --data.split_by income",
}


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    # Seeding leaves variables behind.
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def bare():
    Path("bare.yaml").write_text(BARE)
    return f"--config bare.yaml {NO_LOGGER}"


def run(line):
    main(line.split())


def only(pattern):
    (path,) = Path().glob(pattern)
    return path


def checkpoint(folder):
    return torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True)


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_runs_by_name(name, capsys):
    write_small_copy(Path("data"))
    write_folders("photos", ["cat", "dog"])
    write_folders("night", ["dog"])
    houses().to_csv("houses.csv", index=False)
    command, options = COMMANDS[name].split(" ", 1)
    run(f"{command} --config {name} {options} {QUICK} {NO_LOGGER}")

    folder = only(f"runs/{name}-*")
    page = sorted(folder.glob("xai/*/report.html"))[0]
    report, printed = xai.Report.load(page.parent), capsys.readouterr().out
    assert str(report) in printed
    assert str(page) in printed
    callbacks = yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["callbacks"]
    audits = [each for each in callbacks if "max_samples" in each.get("init_args", {})]
    assert len(report.sections) == len(audits) > 1
    assert command == "test" or checkpoint(folder)["global_step"] > 0


def test_help_lists_the_configs_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "lightning_xai", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in COMMANDS)
    assert "torch" not in result.stderr


def test_one_config_run_twice_keeps_both_runs(bare):
    for seed in (1, 2):
        run(f"fit {bare} --run_name same --trainer.default_root_dir elsewhere --seed_everything {seed}")
    for seed, folder in enumerate(["elsewhere/same", "elsewhere/same-2"], 1):
        assert yaml.safe_load(Path(folder, "config.yaml").read_text())["seed_everything"] == seed
    run("fit --config elsewhere/same/config.yaml")
    first, again = (checkpoint(f"elsewhere/{name}")["state_dict"] for name in ("same", "same-3"))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert {path.name for path in Path().iterdir()} == {"bare.yaml", "elsewhere"}


def test_one_command_starts_and_resumes_and_the_checkpoint_is_tested(bare):
    for epochs in (1, 2):
        run(f"fit {bare} --run_name long --ckpt_path last --trainer.max_epochs {epochs}")
        assert checkpoint("runs/long")["global_step"] == 2 * epochs
    with pytest.warns(UserWarning, match="model.width=2 is used, not 4"):
        run(f"test {bare} --run_name long --ckpt_path last --model.width 4")
    assert len(list(Path("runs/long").glob("config*.yaml"))) == 3
    assert {path.name for path in only("runs/*").glob("xai/*")} == {"val", "val-2", "test"}


def test_a_resumed_run_does_not_repeat_its_first_epoch(bare, monkeypatch):
    seen = []
    monkeypatch.setattr(xai.ConvNet, "on_train_batch_start", lambda _, batch, index: seen.append(batch[0]))
    for epochs in (1, 2):
        run(f"fit {bare} --run_name long --ckpt_path last --seed_everything 0 --trainer.max_epochs {epochs}")
    assert len(seen) == 4
    assert not torch.equal(seen[0], seen[2])


def test_a_terminated_fit_does_not_exit_as_a_success(bare, monkeypatch):
    monkeypatch.setattr(xai.ConvNet, "on_train_batch_end", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as stopped:
        run(f"fit {bare}")
    assert stopped.value.code == 143


def test_added_callbacks_join_the_shipped_ones_and_share_the_audit_settings():
    added = json.dumps({"class_path": "Calibration", "init_args": {"name": "own", "max_samples": 7}})
    options = f"--config=demo {NO_LOGGER} --audit.max_samples 4 --data.corruptions []".split()
    with pytest.warns(UserWarning, match="random weights"):
        main(["test", *options, f"--trainer.callbacks+={added}"])
    table = xai.Report.load(only("runs/*/xai/test")).table()
    assert {"drift", "calibration", "stability", "own"} <= set(table.audit)
    sizes = table.query("stat == 'accuracy' and split == 'id'").set_index("audit").n
    assert (sizes["calibration"], sizes["own"]) == (4, 7)


def test_weights_are_tested_without_a_checkpoint(bare, recwarn):
    write_small_copy(Path("data"))
    model = xai.ViT(width=8, depth=1, heads=2, mlp_width=8)
    model.net.head.bias.data[3] = 100
    save_file(model.net.state_dict(), "sure.safetensors")
    run(
        f"test --config configs/vit_cifar10.yaml {FEW} {TINY_VIT} {NO_LOGGER} "
        "--model.weights sure.safetensors --audit.max_samples 20 --trainer.callbacks [Calibration]"
    )
    scores = xai.Report.load(only("runs/*/xai/test")).scalars()
    assert (scores["calibration/id/accuracy"], scores["calibration/id/confidence"]) == pytest.approx((0.1, 1))
    assert not [warning for warning in recwarn if "random weights" in str(warning.message)]


def test_a_checkpoint_brings_its_model_class_names_and_image_size(monkeypatch):
    names = ["007", "1e3", "<b>=1+1", "null", "true"]
    write_folders("photos", names, count=3)
    write_folders("2024/test", names[2:4], count=3)
    common = f"--config image_folders {QUICK} {NO_LOGGER} --trainer.callbacks [Calibration] --run_name mine"
    run(
        f"fit {common} --data.root photos --data.image_size 16 "
        "--model.name test_resnet --model.pretrained false"
    )
    path = only("runs/mine/checkpoints/*.ckpt")
    assert xai.TimmClassifier.load_from_checkpoint(path).classes == names
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("a download"))
    run(f"test {common} --data.root 2024 --ckpt_path {path}")
    report = xai.Report.load("runs/mine/xai/test")
    assert report.about["classes"] == names
    assert set(report.samples.label) == {2, 3}
    assert report.about["input"] == xai.Report.load("runs/mine/xai/val").about["input"]


def test_the_ladder_takes_its_model_from_the_checkpoint():
    write_small_copy(Path("data"))
    common = f"{FEW} {QUICK} {NO_LOGGER} --trainer.callbacks [Calibration] --run_name vit"
    run(f"fit --config vit_cifar10 {TINY_VIT} {common}")
    run(f"test --config cifar10_ladder {common} --ckpt_path {only('runs/vit/checkpoints/*')}")
    report = xai.Report.load("runs/vit/xai/test")
    assert report.about["model"] == "ViT"
    assert set(xai.corruption_ladder()) <= set(report.table().query("stat == 'accuracy'").split)


def test_a_table_of_classes_is_audited_with_its_names():
    houses().to_csv("houses.csv", index=False)
    run(
        f"fit --config california_housing {QUICK} {NO_LOGGER} --model MLPClassifier --data.path houses.csv "
        "--data.target town --data.split_by income"
    )
    report = xai.Report.load(only("runs/*/xai/test"))
    assert report.about["classes"] == ["east", "west"]
    assert {"fidelity/low/agreement", "fidelity/high/accuracy_gap"} <= set(report.scalars())


def test_the_config_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
    Path("mine.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    run(f"fit --config mine.yaml {QUICK} {NO_LOGGER} --audit.max_samples 4")
    assert (
        "drift/contrast_2/integrated_gradients/iou" in xai.Report.load(only("runs/mine-*/xai/val")).scalars()
    )


@pytest.mark.parametrize(
    ("fast", "options", "precision"),
    [(True, "", "bf16-mixed"), (False, "", None), (True, "--trainer.precision 32-true", "32-true")],
)
def test_mixed_precision_follows_the_hardware(bare, monkeypatch, fast, options, precision):
    monkeypatch.setattr(runner, "has_bf16", lambda accelerator: fast)
    run(f"validate {bare} --mixed_precision true --trainer.callbacks null {options}")
    assert yaml.safe_load(only("runs/*/config.yaml").read_text())["trainer"]["precision"] == precision


def test_without_a_login_wandb_runs_offline_in_the_run_folder(bare, monkeypatch, capsys):
    started, init = {}, runner.wandb.init

    def offline_whatever_is_asked(**settings):
        started.update(settings)
        return init(**settings | {"mode": "offline"})

    monkeypatch.setattr(runner, "wandb_is_online", lambda: False)
    monkeypatch.setattr(runner.wandb, "init", offline_whatever_is_asked)
    run("fit --config bare.yaml --run_name mine --trainer.logger.project digits")
    assert (started["mode"], started["name"], started["project"]) == ("offline", "mine", "digits")
    record = only("runs/mine/wandb/offline-run-*/*.wandb")
    assert f"wandb sync {record.parent}" in capsys.readouterr().out
    assert b"lightning_xai.Calibration" in record.read_bytes()
    assert b"val_calibration/id/ece" in record.read_bytes()


def test_two_ranks_share_one_folder(bare):
    options = f"fit {bare} --trainer.devices 2 --trainer.strategy ddp --test_after_fit true".split()
    command = [sys.executable, "-m", "lightning_xai", *options]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert {path.name for path in only("runs/*").iterdir()} == {"config.yaml", "checkpoints", "xai"}
    assert result.stdout.count("Run folder") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "not a command. Choose from demo, fit"),
        ("fit --config resnet", "These are shipped: california_housing"),
        ("test --config demo --ckpt_path gone.ckpt", "No checkpoint at .*gone.ckpt"),
        ("test --config demo --ckpt_path last", "needs the --run_name"),
        ("test --config demo --ckpt_path last --run_name gone", "No checkpoint at .*runs/gone"),
        ("demo --run_name ../x", "is a path"),
        ("demo --audit.max_samples 0", "max_samples"),
        ("demo --data.corruptions [fog]", "needs a severity"),
        ("test --config resnet18_cifar10 --data.download false", "Found neither Parquet files"),
        ("fit --config california_housing --data.path gone.csv", "No file .*gone.csv"),
    ],
)
def test_mistakes_end_in_a_message_and_leave_no_folder(line, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(f"{line} {NO_LOGGER}")
    assert not list(Path().glob("runs/*"))


def test_a_run_that_stops_at_a_bad_picture_leaves_its_name_free():
    write_folders("photos", ["cat", "dog"])
    write_folders("night", ["cat", "dog"])
    Path("night/dog/cut.png").touch()
    options = COMMANDS["image_folders"].removeprefix("fit")
    with pytest.raises(SystemExit, match="Cannot read the picture"):
        run(f"fit --config image_folders {options} {QUICK} --run_name mine")
    assert not Path("runs/mine").exists()
    assert runner.wandb.run is None


def test_a_tested_checkpoint_is_reported_under_its_training_seed(bare):
    run(f"fit {bare} --run_name mine --seed_everything 7")
    run(f"test {bare} --run_name mine --ckpt_path last --seed_everything 0")
    about = xai.Report.load("runs/mine").about
    assert (about["stage"], about["train_seed"]) == ("test", 7)
