"""`lightning-xai report`: compare saved runs, locally and on W&B."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning-xai report",
        description="Compare runs: the mean and spread over each model's seeds, as a page, Markdown and CSV.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run, or of a saved report")
    parser.add_argument(
        "--out", type=Path, default="comparison", help="where to write (default: %(default)s)"
    )
    parser.add_argument("--wandb", action="store_true", help="also make a W&B Report on the runs")
    args = parser.parse_intermixed_args(argv)

    from lightning_xai.reporting.comparison import compare

    try:
        comparison = compare(args.runs, args.out)
    except (OSError, ValueError) as error:
        raise SystemExit(f"lightning-xai report: {error}") from error
    if len(comparison.runs) == 1:
        # A run that was killed has a saved report but no page.
        report = comparison.runs[0].report
        report.to_html(args.out / "report.html")
        print(f"{report}\n\nPage: {args.out / 'report.html'}")
    else:
        print(comparison)
    print(f"Comparison: {args.out / 'comparison.html'}, with Markdown and CSV beside it")

    if args.wandb:
        from lightning_xai.reporting.wandb_report import NotPublished, publish

        try:
            print(f"W&B Report: {publish(args.runs)}")
        except NotPublished as error:
            raise SystemExit(f"lightning-xai report: {error}") from error
