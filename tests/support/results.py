"""Reading a report's findings and per-sample scores."""


def sentences(report):
    return [finding.text for _, finding in report.findings()]


def values(report, split, stat):
    rows = report.samples.query("split == @split and stat == @stat")
    return rows.sort_values("index").value.to_numpy()
