"""Several runs: which are seeds of one model, and what keeps their numbers from being compared."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_xai.core.shapes import CLEAN, Section, Stat
from lightning_xai.reporting import store
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.summary import unlogged_splits
from lightning_xai.reporting.words import shorten

# These change which samples are drawn or how the work is done, but not what is measured.
HARMLESS = ("seed", "chunk_size", "every_n_epochs")


@dataclass(frozen=True)
class ComparedRun:
    name: str
    model: str  # The same for the seeds of one model, and for no other run.
    report: Report


def load_runs(sources: Sequence[str | Path | Report]) -> list[ComparedRun]:
    """Runs from their folders or reports. One that is given twice counts once."""
    if not sources or isinstance(sources, str):
        raise ValueError('Give a list of one or more runs, such as ["runs/a", "runs/b"].')
    found: dict[object, tuple[str, Report]] = {}
    for place, source in enumerate(sources, 1):
        if isinstance(source, Report):
            found.setdefault(id(source), (f"report {place}", source))
        else:
            found.setdefault(store.locate(Path(source))[0].resolve(), (str(source), Report.load(source)))
    abouts = [report.about for _, report in found.values()]
    runs = [ComparedRun(name, _model_label(report.about, abouts), report) for name, report in found.values()]
    # With a seed in common, runs differ in something that no report records, such as the schedule.
    seeds = Counter((run.model, run.report.about.get("train_seed")) for run in runs)
    unlike = {model for (model, seed), count in seeds.items() if count > 1 and seed is not None}
    return [replace(run, model=f"{run.model} in {run.name}") if run.model in unlike else run for run in runs]


def conditions(run: ComparedRun, section: Section, stat: Stat) -> dict[str, Any]:
    """The settings that bear on one stat. Other explainers and other shifts do not."""
    found = {name: value for name, value in section.settings.items() if name not in HARMLESS}
    explainers, shifts = (found.pop(kind, None) or {} for kind in ("explainers", "shifts"))
    if stat.explainer in explainers:
        found[f"explainer {stat.explainer}"] = explainers[stat.explainer]
    if stat.split in shifts:
        found[f"shift {stat.split}"] = shifts[stat.split]
    elif stat.split != CLEAN:  # A mean over the ladder.
        found["ladder"] = {name: shifts.get(name) for name in sorted(unlogged_splits(section))}
    return {"stage": run.report.about.get("stage"), **found}


def differences(mappings: Sequence[dict[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all the mappings."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({_canonical(mapping.get(key)) for mapping in mappings}) > 1]


def describe(mapping: dict[str, Any], keys: Iterable[str]) -> str:
    """Exact values, so that two descriptions are equal only where the values are."""
    values = ((key, mapping.get(key)) for key in keys)
    return ", ".join(
        f"{key}={value if isinstance(value, str) else _canonical(value)}" for key, value in values
    )


def who_has(values: Iterable[tuple[ComparedRun, Any]]) -> str:
    """Such as `15 in runs/a, runs/b; 10 in runs/c`."""
    names: dict[str, list[str]] = {}
    for run, value in values:
        names.setdefault(value if isinstance(value, str) else _canonical(value), []).append(run.name)
    return "; ".join(f"{shorten(value, 160)} in {', '.join(runs)}" for value, runs in names.items())


def cautions(runs: list[ComparedRun]) -> list[str]:
    """What makes runs unlike, beyond their audits' settings."""
    found = []
    for fact in ("task", "input", "classes"):
        known = [(run, run.report.about[fact]) for run in runs if run.report.about.get(fact)]
        if len({_canonical(value) for _, value in known}) > 1:
            found.append(f"Not comparable: the runs differ in their {fact} ({who_has(known)}).")
    for audit in dict.fromkeys(section.name for run in runs for section in run.report.sections):
        sections = [(run, s) for run in runs for s in run.report.sections if s.name == audit]
        if missing := [run.name for run in runs if all(run is not other for other, _ in sections)]:
            found.append(f"The audit {audit} did not run in {', '.join(missing)}.")
        sizes = [(run, max((stat.n for stat in s.stats), default=0)) for run, s in sections]
        if max(n for _, n in sizes) > 1.05 * min(n for _, n in sizes):
            found.append(f"The audit {audit} saw different numbers of samples ({who_has(sizes)}).")
    for model in dict.fromkeys(run.model for run in runs):
        group = [run for run in runs if run.model == model]
        unseeded = [run.name for run in group if run.report.about.get("train_seed") is None]
        epochs = [(run, run.report.about.get("epoch")) for run in group]
        if len(group) > 1 and unseeded:
            found.append(
                f"The runs of {model} do not each have a seed of their own (none in {', '.join(unseeded)}), "
                "so their spread may not be that of independent training."
            )
        if len({epoch for _, epoch in epochs} - {None}) > 1:
            found.append(f"The runs of {model} were audited at different epochs ({who_has(epochs)}).")
    return found


def _model_label(about: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The model's name, with whatever tells it from other models of that name."""

    def traits(each: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in (each.get("hyperparameters") or {}).items() if name != "seed"}

    name = str(about.get("model", "model"))
    namesakes = [each for each in everyone if each.get("model") == about.get("model")]
    parts = [describe(traits(about), differences([traits(each) for each in namesakes]))]
    # A plain nn.Module has no hyperparameters, and a ResNet-18 and a ResNet-50 share their class.
    if len({each.get("parameters") for each in namesakes if traits(each) == traits(about)}) > 1:
        parts.append(describe(about, ["parameters"]))
    detail = ", ".join(filter(None, parts))
    return f"{name} ({detail})" if detail else name


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)
