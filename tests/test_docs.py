"""The manual's Python blocks run, in order within a page, and its links lead somewhere."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_xai as xai
from tests.support import toys

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toys.cnn().train()

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, *indices):
        self.log("val_loss", self.training_step(batch))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_python_blocks_run(page, no_page):
    names = {"model": Model(), "xai": xai, "L": L, "__name__": "docs"}
    names |= {
        name: toys.image_loader(12, seed)
        for seed, name in enumerate(("train_loader", "val_loader", "other_loader"))
    }
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    made = [value for value in names.values() if isinstance(value, xai.Report)]
    assert all(report.scalars() for report in made)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
