"""A report in a W&B run. Everything goes through the logger, which keeps it on the scalars' step axis."""

from pathlib import Path
from typing import Any

import pandas as pd
import wandb

from lightning_xai.core.private import key_prefix
from lightning_xai.reporting import store
from lightning_xai.reporting.media import SAMPLES, Plot, key_of, media_of
from lightning_xai.reporting.page import fill
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.words import class_name, marked, slug

MOST_ROWS = 10_000  # W&B cuts a run's tables here.


def link(logger: Any, report: Report) -> None:
    """Put the audits' settings in the run's config, and the run's address in the report."""
    run = logger.experiment
    settings = {section.name: section.settings for section in report.sections}
    run.config.update({"xai": {**run.config.get("xai", {}), **settings}}, allow_val_change=True)
    report.about["wandb"] = {
        "entity": run.entity or "",
        "project": run.project,
        "id": run.id,
        "offline": run.offline,
        "prefix": key_prefix(logger),
    }


def log_media(logger: Any, report: Report, stage: str, step: int) -> None:
    media: dict[str, Any] = {}
    for item in media_of(report, stage):
        if isinstance(item, Plot):
            media[item.key] = wandb.Image(item.picture())
        elif strips := item.strips():
            media[item.key] = [wandb.Image(picture, caption=caption) for picture, caption in strips]
        else:
            splits: dict[str, list] = {}
            for example in item.examples:
                splits.setdefault(example.split, []).append(example)
            media[item.key] = wandb.Html(fill("examples.html", splits=splits, failed={}), inject=False)
    if media:
        logger.log_metrics(media, step)


def log_results(logger: Any, report: Report, stage: str, step: int, folder: Path) -> None:
    """The tables, and the saved report as an artifact."""
    findings = [[section.name, finding.level, finding.text] for section, finding in report.findings()]
    findings += [["", "note", note] for note in report.notes]
    tables = {
        f"{stage}_report/findings": pd.DataFrame(findings, columns=["audit", "level", "text"]),
        f"{stage}_report/stats": report.table(),
    }
    for audit, samples in report.samples.groupby("audit", sort=False, observed=True):
        tables[key_of(stage, str(audit), SAMPLES)] = _wide(samples, report)
    logger.log_metrics({key: _table(frame) for key, frame in tables.items()}, step)

    run = logger.experiment
    artifact = wandb.Artifact(f"xai-{stage}-{slug(run.id)}", type="xai-report")
    for path in [folder / store.INDEX, *store.sample_files(folder), folder / "report.html"]:
        artifact.add_file(str(path))
    run.log_artifact(artifact)


def _wide(samples: pd.DataFrame, report: Report) -> pd.DataFrame:
    """A row for each sample and a column for each score. The splits share the room equally."""
    sample = ["split", "index"]
    rows = samples.drop_duplicates(sample)[[*sample, "label", "prediction"]]
    rows = rows.groupby("split", observed=True).head(MOST_ROWS // rows["split"].nunique())
    if report.about.get("classes"):
        for column in ("label", "prediction"):
            rows[column] = [class_name(value, report.about) for value in rows[column]]
    failed = report.failed()
    scores = samples.merge(rows[sample], on=sample).groupby(["explainer", "stat"], sort=False, observed=True)
    rows = rows.set_index(sample)
    for (explainer, stat), found in scores:
        name = marked(f"{explainer}/{stat}" if explainer else stat, explainer, failed)
        values = found.groupby(sample, observed=True)["value"].mean()
        rows[f"{name} (score)" if name in (*sample, *rows.columns) else name] = values
    return rows.reset_index()


def _table(frame: pd.DataFrame) -> wandb.Table:
    cells = frame.astype(object).where(frame.notna(), None)
    return wandb.Table(columns=list(frame.columns), data=cells.to_numpy().tolist())
