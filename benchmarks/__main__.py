"""Times cfsql on simulated data, and prints a Markdown table.

python -m venv .venv-peers
.venv-peers/bin/pip install causallib delicatessen doubleml lifelines pyarrow zepid
python -m benchmarks targets --peers .venv-peers/bin/python
python -m benchmarks grid --peers .venv-peers/bin/python --rows 100000 --ways duckdb macros
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings

from benchmarks import grid, targets, tasks


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for module, options in {
        targets: {"goals": targets.GOALS},
        grid: {"verbs": tasks.TASKS, "ways": grid.WAYS, "widths": grid.WIDTHS},
    }.items():
        own = commands.add_parser(module.__name__.split(".")[-1], help=module.__doc__)
        own.add_argument("--peers", help="the Python of the peers' environment")
        for name, choices in options.items():
            own.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
        if module is grid:
            own.add_argument("--rows", nargs="+", type=int, default=grid.SIZES)
            own.add_argument("--limit", type=float, default=120, help="seconds, for one cell")
    chosen = parser.parse_args()
    if chosen.command == "targets" and not chosen.peers:
        for name in targets.NEED_PEERS.keys() & chosen.goals:
            parser.error(f"the goal `{name}` needs --peers")
    # New processes must start from compiled modules, as those of an installed package do.
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]]))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        if chosen.command == "grid":
            grid.run(folder, chosen)
        elif not targets.run(folder, chosen):
            sys.exit("A goal was missed.")


if __name__ == "__main__":
    main()
