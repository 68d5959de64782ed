"""The report as one self-contained page."""

import html

from lightning_xai.reporting.report import Report


def render(report: Report) -> str:
    return f'<!doctype html><meta charset="utf-8"><pre>{html.escape(str(report))}</pre>'
