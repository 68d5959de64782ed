import base64
import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_xai.core.shapes import Curve, Finding, Section, Series, Stat
from lightning_xai.reporting.comparison import compare
from lightning_xai.reporting.drawing import panel_svgs
from lightning_xai.reporting.figures import curve_figures, trend_curves
from lightning_xai.reporting.page import render
from lightning_xai.reporting.report import Report
from tests.support.report_samples import MARKUP, MATHS, make_report

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def page():
    return render(make_report())


def texts_of(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_the_terminal_gives_warnings_first_and_only_headline_stats():
    text = str(make_report())
    assert text.index("Maps move") < text.index("Maps hold") < text.index("0.200 [0.180, 0.220]")
    assert "Do not rely on broken: Its maps ignore the weights." in text
    assert "broken (failed check)  noise" in text
    assert "fog_3" not in text
    assert "degenerate" not in text


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.text(min_size=1, max_size=150), min_size=1, max_size=4, unique=True), st.integers(1, 9))
def test_the_terminal_keeps_every_number_within_100_columns(names, count):
    headline = {f"stat{i}": "" for i in range(count)}
    stats = [
        Stat(name, name, stat, 0.1 * i + 0.01 * j, -0.5, 0.9, 1000)
        for i, stat in enumerate(headline)
        for j, name in enumerate(names)
    ]
    findings = [Finding("warning", " ".join(names))]
    text = str(Report([Section("a", names[0], "", headline, {}, stats=stats, findings=findings)]))
    assert max(map(len, text.split("\n"))) <= 100
    assert all(f"{stat.value:.3f} [" in text for stat in stats)
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", text)


def test_the_page_runs_from_findings_to_settings(page):
    places = [
        page.index(f'<section id="{name}"') for name in ("findings", "audit-1", "trend", "worst", "settings")
    ]
    assert places == sorted(places)
    assert page.index("Maps move") < page.index("Maps hold") < places[1]
    assert page.index("All 17 numbers") < page.index("0.987")  # The ladder's, folded away.


def test_the_page_fetches_nothing_and_keeps_names_as_text(page):
    assert all(url.startswith(("data:image/", "#")) for url in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert MARKUP not in page
    assert html.escape(MARKUP) in page
    svgs = [base64.b64decode(code) for code in re.findall(r"svg\+xml;base64,([^\"]*)", page)]
    assert {MATHS, MARKUP} <= {text for svg in svgs for text in texts_of(svg)}


def test_a_failed_explainer_is_never_named_without_its_mark(page):
    figures = page[page.index('<section id="audit-1"') :]
    text = re.sub(r"<[^>]*>", "", figures)
    assert text.count("broken") == text.count("broken (failed check)") > 5
    assert "map (failed check)" in text
    assert "failed check" not in render(make_report(failed=False))


def test_the_findings_of_other_audits_mark_a_failed_explainer():
    report = make_report()
    report.sections.append(
        Section("b", "", "", {}, {}, findings=[Finding("ok", "Both broken and broken_2 hold.")])
    )
    assert "Both broken (failed check) and broken_2 hold." in str(report)


def test_points_and_levels_are_drawn_where_their_values_are():
    series = [Series("a", [0.0, 1.0], [0.2, 0.8]), Series("control", [0.0, 1.0], [0.4, 0.4], control=True)]
    (figure,) = curve_figures(Report(), [Curve("k", "", "", "x", "y", series, levels={"chance": 0.5})])
    heights = {}
    for path in ElementTree.fromstring(panel_svgs(figure, 400)[0]).iter(f"{SVG}path"):
        for label, look in figure.legend.items():
            if path.get("clip-path") and look.colour in path.get("style"):
                heights[label] = [float(y) for y in re.findall(r"[ML] \S+ (\S+)", path.get("d"))]
    low, high = heights["a"]
    assert heights["chance"] == pytest.approx([low + (high - low) / 2] * 2)
    assert heights["control"] == pytest.approx([low + (high - low) / 3] * 2)


def test_the_trend_counts_steps_when_an_epoch_has_several_passes():
    report = make_report()
    curve = trend_curves(report, report.sections[0])[0]
    assert (curve.x_label, curve.series[1].x, curve.series[1].y) == ("epoch", [0, 1, 2], [0, 0.1, 0.2])
    report.history = [row | {"epoch": 0} for row in report.history]
    assert trend_curves(report, report.sections[0])[0].series[0].x == [0, 10, 20]
    report.history = [row for row in report.history if row["step"] == 0]
    assert trend_curves(report, report.sections[0]) == []


def test_drawing_neither_reads_nor_changes_the_users_matplotlib(page):
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = dict.copy(matplotlib.rcParams)
        assert render(make_report()) == page
        assert dict.copy(matplotlib.rcParams) == before
    assert plt.get_fignums() == []


def test_an_empty_report_still_prints_and_draws():
    assert "Explanation audit" in str(Report())
    assert "drew no conclusion" in render(Report())


MEASURE = """<pre id="out"></pre><script>onload = () => out.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    page.querySelectorAll("details").forEach(fold => fold.open = true);
    return {
      title: page.querySelector("h1").textContent,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      broken: [...page.images].filter(image => !image.naturalWidth).length,
      links: [...page.links].filter(link => !page.querySelector(link.hash)).length,
    };
  }))</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_chromium_shows_every_page_whole_on_a_desktop_and_a_phone(tmp_path):
    name = MARKUP + "x" * 60
    frames = [make_report(kind, model=name)._repr_html_() for kind in ("image", "text", "table")]
    compare([make_report(model=name)], tmp_path)
    compared = html.escape((tmp_path / "comparison.html").read_text("utf-8"))
    frames.append(f'<iframe style="width:100%" srcdoc="{compared}"></iframe>')
    body = "".join(f'<div style="width:{width}px">{frame}</div>' for width in (1280, 360) for frame in frames)
    (tmp_path / "all.html").write_text(f'<meta charset="utf-8">{body}{MEASURE}', "utf-8")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/c",
    ]
    command = ["chromium", *options, "--dump-dom", (tmp_path / "all.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', dom)[1]))
    assert found == [{"title": name, "overflow": 0, "broken": 0, "links": 0}] * 8
