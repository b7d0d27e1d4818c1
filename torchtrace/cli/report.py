"""``torchtrace-report``."""

import argparse
from pathlib import Path

from torchtrace.cli.console import plain_errors
from torchtrace.report import write_report


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the runs under a folder, in tables and plots.")
    parser.add_argument("folder", type=Path, help="searched for runs, at any depth")
    parser.add_argument("--out", type=Path, help="where to write (default: FOLDER/report)")
    parser.add_argument("--metric", help="a logged tag, such as losses/td_error (default: each run's score)")
    arguments = parser.parse_args()
    with plain_errors():
        report = write_report(arguments.folder, arguments.out, arguments.metric)
    print(f"{report.text}\nWritten to {report.folder}")
