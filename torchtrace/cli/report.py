"""``torchtrace-report``."""

import argparse
from pathlib import Path

from torchtrace.cli.console import plain_errors
from torchtrace.report import write_report


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the runs under a folder, in tables and plots.")
    parser.add_argument("folder", type=Path, help="searched for runs, at any depth")
    parser.add_argument("--out", type=Path, help="where to write (default: FOLDER/report)")
    arguments = parser.parse_args()
    out = arguments.out or arguments.folder / "report"
    with plain_errors():
        print(write_report(arguments.folder, out))
    print(f"Written to {out}")
