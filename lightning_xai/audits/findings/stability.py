"""The stability audit's figures and findings."""

from collections.abc import Iterable, Sequence

from lightning_xai.audits.findings.figures import below, dots, listed, told, which
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Series, Shape


def describe(summary: Summary, explainers: list[str], control: str, radii: Sequence[int]) -> Iterable[Shape]:
    for name in explainers:
        yield from _findings(summary, name, control, radii[-1])
    names = [*explainers, control]
    for split in dict.fromkeys(stat.split for name in names for stat in summary.across("sufficiency", name)):
        series = [
            s for name in names for s in line(summary, name, split, name, "rate", radii, name == control)
        ]
        caption = (
            "Higher is steadier. An explanation is worth something only where it stands above the random one."
        )
        yield Curve(
            key="curves",
            title="Stability over radii",
            caption=caption,
            x_label="features added, at most",
            y_label="stability rate",
            series=series,
            panel=split,
        )
    series = [s for name in names for s in dots(name, summary.across("sufficiency", name), name == control)]
    if series:
        caption = "How often the selected features alone give the model's prediction."
        yield Curve(
            "sufficiency", "Sufficiency", caption, x_label="", y_label="share of samples", series=series
        )


def line(
    summary: Summary,
    label: str,
    split: str,
    name: str,
    kind: str,
    radii: Sequence[int],
    control: bool = False,
) -> list[Series]:
    """The stats `<kind>_r<radius>` over the radii, or nothing if there are none."""
    stats = {float(r): stat for r in radii if (stat := summary.get(split, f"{kind}_r{r}", name))}
    y, low, high = ([getattr(stat, part) for stat in stats.values()] for part in ("value", "low", "high"))
    return [Series(label, list(stats), y, low, high, control, name)] if stats else []


def _findings(summary: Summary, name: str, control: str, radius: int) -> Iterable[Finding]:
    column = f"rate_r{radius}"
    rate, chance = summary.get(CLEAN, column, name), summary.get(CLEAN, column, control)
    if rate is None:
        return
    rows = summary.rows[CLEAN]
    gain = intervals.mean(rows[f"{name}/{column}"] - rows[f"{control}/{column}"]) if chance else None
    if chance and gain and gain.low is not None and gain.high is not None:
        numbers = f"rate {told(rate)} against {chance.value:.2f} at radius {radius}, from {rate.n} samples"
        if gain.low > 0:
            yield Finding(
                "ok", f"On clean data, {name} explanations are more stable than random ones ({numbers})."
            )
        elif gain.high < 0:
            yield Finding(
                "warning", f"On clean data, {name} explanations are less stable than random ones ({numbers})."
            )
        else:
            yield Finding(
                "note",
                f"On clean data, the stability of {name} cannot be told from a random explanation's "
                f"({numbers}).",
            )
    if fallen := [stat for stat in summary.across(column, name, clean=False) if below(stat, rate)]:
        worst, splits = min(fallen, key=lambda stat: stat.value), [stat.split for stat in fallen]
        yield Finding(
            "warning",
            f"The stability of {name} falls on {listed(splits)}: from {told(rate)} to "
            f"{told(worst)}{which(worst.split, splits)}, at radius {radius}.",
        )
    if (enough := summary.get(CLEAN, "sufficiency", name)) and below(enough, 0.5):
        yield Finding(
            "warning",
            f"The features that {name} selects give the model's prediction for only {told(enough, '.0%')} "
            "of clean samples, so its stability is mostly that of another answer.",
        )
