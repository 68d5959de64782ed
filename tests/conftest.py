import os
from pathlib import Path

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def _folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def data_root():
    """Parquet copies of CIFAR-10, CIFAR-100 and SVHN, and the other large inputs."""
    return _folder("LIGHTNING_XAI_DATA")


@pytest.fixture(scope="session")
def weights_root():
    """Trained CIFAR-10 weights."""
    return _folder("LIGHTNING_XAI_WEIGHTS")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_page(monkeypatch):
    """For tests of many Trainers that do not look at the page, which takes seconds to draw."""
    monkeypatch.setattr(
        "lightning_xai.reporting.report.Report.to_html", lambda self, path: Path(path).touch()
    )
