"""The command line: `python -m coda_compile COMMAND`."""

from __future__ import annotations

import argparse


def main() -> None:
    parser = argparse.ArgumentParser("python -m coda_compile")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small built-in model for one step, and show the report")
    parser.parse_args()
    from coda_compile import demo

    demo.run()


if __name__ == "__main__":
    main()
