"""A W&B Report on runs that logged their audits: a section for each audit, with the runs compared."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as wr
from wandb_workspaces import expr

from lightning_xai.reporting import store
from lightning_xai.reporting.comparison import Comparison, compare
from lightning_xai.reporting.media import media_of
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.runs import ComparedRun
from lightning_xai.reporting.summary import headline_stats
from lightning_xai.reporting.words import marked, shorten

STEP = "trainer/global_step"
FULL_WIDTH = 24


class NotPublished(RuntimeError):
    """No W&B Report was made. The message says what to do."""


def publish(folders: Sequence[str | Path]) -> str:
    """Make a W&B Report on the runs in these folders, in the first run's project, and return its URL."""
    comparison = compare(folders)
    # A run's folder may hold a validation report as well as the test report.
    runs = [
        ComparedRun(run.name, run.model, Report.load(path))
        for run in comparison.runs
        for path in store.locate(Path(run.name))
    ]
    if unlinked := [run.name for run in runs if "wandb" not in run.report.about]:
        raise NotPublished(
            f"Nothing was sent: {', '.join(dict.fromkeys(unlinked))} was not logged to W&B. "
            "Leave it out, or repeat it with a WandbLogger."
        )
    offline = any(run.report.about["wandb"]["offline"] for run in runs)
    sync = "upload the offline runs with `wandb sync`, " if offline else ""
    then = f"{sync}and repeat this command."
    # wandb-workspaces would send its requests even in offline mode.
    if (mode := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
        raise NotPublished(
            f"Nothing was sent: W&B is in {mode} mode. Unset WANDB_MODE (or run `wandb online`), "
            f"run `wandb login`, {then}"
        )
    if not wandb.login(prompt=False, verify=False):
        raise NotPublished(f"Nothing was sent: you are not logged in to W&B. Run `wandb login`, {then}")
    try:
        entity = (
            "" if all(run.report.about["wandb"]["entity"] for run in runs) else wandb.Api().default_entity
        )
        return _build(comparison, runs, entity or "").save().url
    except (ValueError, wandb.Error) as error:
        raise NotPublished(
            f"W&B did not take the report: {error}\nCheck `wandb login --verify`, {then}"
        ) from error


def _build(comparison: Comparison, runs: list[ComparedRun], default_entity: str) -> wr.Report:
    blocks: list[Any] = [wr.CalloutBlock(warning) for warning in comparison.warnings]
    blocks += [
        wr.P(f"{run.name}: {run.model}, W&B run {run.report.about['wandb']['id']}") for run in comparison.runs
    ]
    sections = {section.name: section for run in reversed(runs) for section in run.report.sections}
    for audit in dict.fromkeys(section.name for run in runs for section in run.report.sections):
        blocks += [wr.H1(sections[audit].title), wr.P(sections[audit].guide)]
        findings: list[Any] = [
            f"{run.name}: {finding.text}"
            for run in comparison.runs
            for section, finding in run.report.findings()
            if section.name == audit and finding.level == "warning"
        ]
        if findings:
            blocks.append(wr.UnorderedList(findings))
        panels = _charts(runs, audit) + _browsers(runs, audit)
        blocks += [wr.P(reading) for reading in dict.fromkeys(reading for reading, _ in panels)]
        for place, (_, panel) in enumerate(panels):
            panel.layout = wr.Layout(x=place % 2 * FULL_WIDTH // 2, y=place // 2 * 8, w=FULL_WIDTH // 2, h=8)
        if panels:
            blocks.append(wr.PanelGrid(runsets=_runsets(runs, default_entity), panels=[p for _, p in panels]))
    home = runs[0].report.about["wandb"]
    return wr.Report(
        project=home["project"],
        entity=home["entity"] or default_entity,
        title=shorten(f"Explanation audit of {', '.join(dict.fromkeys(run.model for run in runs))}", 128),
        description="Do the explanations hold under distribution shift? Made by lightning_xai.",
        blocks=blocks,
        width="fluid",
    )


def _charts(runs: list[ComparedRun], audit: str) -> list[tuple[str, Any]]:
    """A panel for each stage, headline stat and explainer, with a line or a bar for each split."""
    failed = {explainer for run in runs for explainer in run.report.failed()}
    keys: dict[tuple[str, str, str], dict[str, None]] = {}
    readings: dict[str, str] = {}
    for run in runs:
        stage = run.report.about["stage"]
        for section in run.report.sections:
            if section.name == audit:
                readings |= section.headline
                for stat in headline_stats(section):
                    key = _logged(run, f"{stage}_{audit}/{stat.path}")
                    keys.setdefault((stage, stat.stat, stat.explainer), {})[key] = None
    trained = any(len({row["step"] for row in run.report.history}) > 1 for run in runs)
    panels: list[tuple[str, Any]] = []
    for (stage, name, explainer), logged in keys.items():
        title = marked(", ".join(filter(None, (stage, name, explainer))), explainer, failed)
        if stage == "val" and trained:
            panel: Any = wr.LinePlot(title=title, x=STEP, y=list(logged))
        else:
            panel = wr.BarPlot(title=title, metrics=list(logged))
        panels.append((f"{name}: {readings[name]}", panel))
    return panels


def _browsers(runs: list[ComparedRun], audit: str) -> list[tuple[str, Any]]:
    panels = {}
    for run in runs:
        stage = run.report.about["stage"]
        for item in media_of(run.report, stage):
            if item.audit == audit:
                key = _logged(run, item.key)
                browser = wr.MediaBrowser(title=f"{stage}, {item.title}", media_keys=[key])
                panels[key] = (f"{item.title}: {item.caption}", browser)
    return list(panels.values())


def _runsets(runs: list[ComparedRun], default_entity: str) -> list[wr.Runset]:
    """The seeds of one model form one run set."""
    ids: dict[tuple[str, str, str], dict[str, None]] = {}
    for run in runs:
        link = run.report.about["wandb"]
        ids.setdefault((run.model, link["entity"] or default_entity, link["project"]), {})[link["id"]] = None
    return [
        wr.Runset(
            entity=entity,
            project=project,
            name=model,
            filters=expr.And(expr.Metric("ID").isin(list(members))),
        )
        for (model, entity, project), members in ids.items()
    ]


def _logged(run: ComparedRun, key: str) -> str:
    """The key as `WandbLogger(prefix=...)` wrote it."""
    prefix = run.report.about["wandb"]["prefix"]
    return f"{prefix}-{key}" if prefix else key
