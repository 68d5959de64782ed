"""A run's report as it grows from pass to pass, and where it is written."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_xai.reporting import loggers
from lightning_xai.reporting.folders import claim_folder
from lightning_xai.reporting.report import Report

CHECKPOINT_KEY = "lightning_xai"
TREND_FIELDS = ("split", "explainer", "stat", "value", "low", "high")


class Record:
    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.report: Report | None = None
        self.passes = 0
        self.step = 0
        self.folder: Path | None = None
        self._history: list[dict[str, Any]] = []
        # The settings under which each audit's history was measured.
        self._settings: dict[str, str] = {}

    def add(self, new: Report, order: list[str], trend: bool) -> Report:
        """The new sections, with the latest ones of the audits that were not due."""
        for section in new.sections:
            section.epoch = new.about["epoch"]
            settings = json.dumps(section.settings, sort_keys=True, default=str)
            if self._settings.setdefault(section.name, settings) != settings:
                self._settings[section.name] = settings
                self._history = [point for point in self._history if point["audit"] != section.name]
            when = {"epoch": new.about["epoch"], "step": new.about["step"], "audit": section.name}
            self._history += [
                when | {name: getattr(stat, name) for name in TREND_FIELDS}
                for stat in section.stats
                if trend and stat.logged and stat.stat in section.headline
            ]
        fresh = {section.name for section in new.sections}
        if self.report is not None:
            old = self.report
            new.sections += [section for section in old.sections if section.name not in fresh]
            new.sections.sort(key=lambda section: order.index(section.name))
            if len(kept := old.samples[~old.samples["audit"].isin(fresh)]):
                new.samples = pd.concat([new.samples, kept], ignore_index=True)
            new.notes += [note for note in old.notes if note not in new.notes]
        new.history = [point for point in self._history if point["audit"] in order]
        self.report, self.passes = new, self.passes + 1
        return new

    def claim(self, root: Path) -> Path:
        """A folder under `root` that holds no other run's report."""
        if self.folder is None:
            self.folder = claim_folder(root / "xai" / self.stage)
        return self.folder

    def publish(self, root: Path, to: list[Any], step: int) -> None:
        assert self.report is not None
        self.step = step
        loggers.log_pass(to, self.report, stage=self.stage, step=step, count=self.passes)
        self.report.save(self.claim(root))

    def finish(self, to: list[Any]) -> None:
        if self.report is not None and self.folder is not None:
            self.report.to_html(self.folder / "report.html")
            loggers.log_end(
                to, self.report, stage=self.stage, step=self.step, count=self.passes, folder=self.folder
            )

    def save_history(self, checkpoint: dict[str, Any]) -> None:
        # One string: anything but plain values would stop the checkpoint loading with `weights_only`.
        state = {"format": 1, "history": self._history, "settings": self._settings, "passes": self.passes}
        checkpoint[CHECKPOINT_KEY] = json.dumps(state)

    def load_history(self, checkpoint: dict[str, Any]) -> None:
        if CHECKPOINT_KEY in checkpoint:
            state = json.loads(checkpoint[CHECKPOINT_KEY])
            self._history, self._settings, self.passes = state["history"], state["settings"], state["passes"]
