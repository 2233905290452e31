"""Says what long work is doing, on a terminal or in a notebook, and nowhere else."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.25

_steps: ContextVar[list[str] | None] = ContextVar("steps", default=None)


def step(description: str) -> None:
    """Name the work that starts now."""
    if (steps := _steps.get()) is not None:
        steps.append(description)


def _is_watched() -> bool:
    marimo = sys.modules.get("marimo")
    in_marimo = marimo is not None and marimo.running_in_notebook()
    return in_marimo or "ipykernel" in type(sys.stderr).__module__ or sys.stderr.isatty()


def _show(verb: str, steps: list[str], done: threading.Event) -> None:
    if done.wait(QUIET_SECONDS):
        return
    from tqdm import tqdm

    with tqdm(bar_format="{desc} [{elapsed}]", leave=False, file=sys.stderr) as bar:
        bar.start_t -= QUIET_SECONDS
        while True:
            bar.set_description_str(f"cfsql {verb}: {steps[-1]}")
            if done.wait(_REFRESH_SECONDS):
                return


@contextmanager
def reporting(verb: str) -> Iterator[None]:
    if sys.stderr is None or not _is_watched():
        yield
        return
    steps, done = ["reading the data"], threading.Event()
    token = _steps.set(steps)
    display = threading.Thread(target=_show, args=(verb, steps, done), daemon=True)
    display.start()
    try:
        yield
    finally:
        done.set()
        display.join()
        _steps.reset(token)
