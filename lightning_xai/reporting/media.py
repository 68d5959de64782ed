"""The figures and galleries that go to loggers, each under its key."""

import itertools
from dataclasses import dataclass, replace

from PIL import Image

from lightning_xai.core.shapes import Example
from lightning_xai.reporting import drawing, pictures
from lightning_xai.reporting.figures import Figure, curve_figures, grid_figures
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.summary import examples_by_split
from lightning_xai.reporting.words import HOW_TO_SEE, mark_mentions, marked, plain, slug, split_name

MOST_EXAMPLES = 16
SAMPLES = "samples"
GROUPS = {
    "gallery": ("Examples", f"Samples beside their maps. {HOW_TO_SEE}"),
    "worst": ("Worst samples", "Where this audit saw the most trouble on each split."),
}


@dataclass(frozen=True)
class Plot:
    key: str
    audit: str
    title: str
    caption: str
    figure: Figure

    def picture(self) -> Image.Image:
        return drawing.picture(self.figure)


@dataclass(frozen=True)
class Gallery:
    key: str
    audit: str
    title: str
    caption: str
    examples: list[Example]

    def strips(self) -> list[tuple[Image.Image, str]]:
        """A picture and a caption for each example. Empty for text and tables."""
        if not all(view.image or view.heat for example in self.examples for view in example.views):
            return []
        tiles = max(len(example.views) for example in self.examples)  # W&B wants a list to be of one size.
        return [(pictures.strip(example.views, tiles), _caption(example)) for example in self.examples]

    def picture(self) -> Image.Image | None:
        strips = self.strips()
        return pictures.stack(strips) if strips else None


def media_of(report: Report, stage: str) -> list[Plot | Gallery]:
    """Nothing is drawn until it is asked for. W&B makes file paths of keys, so they hold only safe names."""
    failed = report.failed()
    media: list[Plot | Gallery] = []
    for section in report.sections:
        figures: list[Figure] = [*curve_figures(report, section.curves), *grid_figures(report, section.grids)]
        taken = {*GROUPS, SAMPLES}
        for figure in figures:
            name = figure.key
            while name in taken:
                name += "_figure"
            taken.add(name)
            key = key_of(stage, section.name, name)
            media.append(Plot(key, section.name, figure.title, figure.caption, figure))
        for group, (title, caption) in GROUPS.items():
            # In turn, so that every split is seen before any is seen twice.
            turns = itertools.zip_longest(*examples_by_split(section, group).values())
            chosen = [example for turn in turns for example in turn if example][:MOST_EXAMPLES]
            examples = [_marked(example, failed) for example in chosen]
            if examples:
                media.append(
                    Gallery(key_of(stage, section.name, group), section.name, title, caption, examples)
                )
    return media


def key_of(stage: str, audit: str, name: str) -> str:
    return f"{stage}_{slug(audit)}/{slug(name)}"


def _marked(example: Example, failed: dict[str, str]) -> Example:
    views = [replace(view, label=marked(view.label, view.explainer, failed)) for view in example.views]
    facts = {mark_mentions(name, failed): fact for name, fact in example.facts.items()}
    return replace(example, views=views, facts=facts)


def _caption(example: Example) -> str:
    facts = [f"{name} {plain(fact)}" for name, fact in example.facts.items()]
    return "; ".join([f"{split_name(example.split)}, sample {example.index}", *facts, *example.tags])
