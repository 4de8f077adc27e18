"""The command line: `python -m coda_compile COMMAND`."""

from __future__ import annotations

import argparse
import importlib
import sys

from coda_compile.cli.loading import UsageError


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m coda_compile")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small built-in model for one step, and show the report")
    commands.add_parser("doctor", help="say whether this machine can run the kernels, and what to fix")
    explain = commands.add_parser("explain", help="show a model's plan for an H100; needs no GPU")
    explain.add_argument("model", help="a Hugging Face name or folder, or file.py:factory")
    explain.add_argument("--batch", type=_positive, default=8, help="for a Hugging Face model")
    explain.add_argument("--sequence", type=_positive, default=2048, help="for a Hugging Face model")
    explain.add_argument("--html", metavar="FILE", help="also save the report as a page")
    check = commands.add_parser("check", help="measure a @gemm_epilogue")
    check.add_argument("reference", metavar="file.py:name")
    check.add_argument("--size", nargs=3, type=_positive, metavar=("M", "N", "K"))
    check.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    arguments = vars(parser.parse_args())
    # Imported late, so that --help does not wait for torch.
    command = importlib.import_module(f"coda_compile.cli.{arguments.pop('command')}")
    try:
        sys.exit(1 if command.run(**arguments) is False else 0)
    except UsageError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
