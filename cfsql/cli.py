"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from cfsql import demo
from cfsql.analyses import macros
from cfsql.errors import Error
from cfsql.version import __version__


def _demo() -> None:
    for section in demo.sections():
        print(section, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="cfsql", description="What would happen under this treatment, in our population?"
    )
    parser.add_argument("--version", action="version", version=f"cfsql {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="analyse a simulated ICU trial and registry").set_defaults(
        run=_demo
    )
    commands.add_parser("macros", help="print the DuckDB table macros").set_defaults(
        run=lambda: print(macros.script())
    )
    try:
        parser.parse_args(arguments).run()
    except Error as error:
        print(f"cfsql: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
