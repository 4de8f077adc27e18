"""The command line: `python -m coda_compile COMMAND`."""

import argparse
import ast
import importlib
import logging
import sys
from typing import Any

from coda_compile.cli.loading import UsageError


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def _add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a Hugging Face name or folder, or file.py:factory")
    command.add_argument("--batch", type=_positive, default=8, help="for a Hugging Face model")
    command.add_argument("--sequence", type=_positive, default=2048, help="for a Hugging Face model")
    command.add_argument("--autocast", action="store_true", help="call the model under bfloat16 autocast")
    command.add_argument(
        "--option",
        dest="options",
        type=_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of torch.compile's options, such as coda.min_rows=256",
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m coda_compile")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small built-in model for one step, and show the report")
    commands.add_parser("doctor", help="say whether this machine can run the kernels, and what to fix")
    explain = commands.add_parser("explain", help="show a model's plan for an H100; needs no GPU")
    _add_model(explain)
    explain.add_argument("--html", metavar="FILE", help="also save the report as a page")
    compare = commands.add_parser("compare", help="time a training step under eager, Inductor and coda")
    _add_model(compare)
    compare.add_argument("--steps", type=_positive, default=10, help="timed, after as many untimed ones")
    check = commands.add_parser("check", help="measure a @gemm_epilogue")
    check.add_argument("reference", metavar="file.py:name")
    check.add_argument("--size", nargs=3, type=_positive, metavar=("M", "N", "K"))
    check.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    arguments = vars(parser.parse_args())
    # Without a GPU, Inductor's C++ builder warns that it finds no CUDA, which it does not need.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # Imported late, so that --help does not wait for torch.
    command = importlib.import_module(f"coda_compile.cli.{arguments.pop('command')}")
    try:
        sys.exit(1 if command.run(**arguments) is False else 0)
    except UsageError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
