"""The progress of `fit`: a bar on a terminal, and elsewhere a line now and then."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from time import monotonic

Show = Callable[[int, str], None]  # takes the steps done, and a caption
_SECONDS_BETWEEN_LINES = 10


def progress_display(done: int, total: int | None, wanted: bool) -> AbstractContextManager[Show]:
    """Opens the display. `total` is the number of steps if known, and `done` those before a resumed run began."""
    if not wanted or sys.stderr is None:
        return nullcontext(lambda *_: None)
    return _bar(done, total) if sys.stderr.isatty() else nullcontext(_lines(done, total))


@contextmanager
def _bar(done: int, total: int | None) -> Iterator[Show]:
    from rich import console, progress  # slow to import, and needed only here

    caption = progress.TextColumn("{task.description}", markup=False)
    columns = caption, progress.BarColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True)
    # Redirected, a callback's prints appear above the bar. Those meant for a file or a pipe must stay there.
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda steps, text: bar.update(task, completed=steps, description=text)


def _lines(done: int, total: int | None) -> Show:
    start = last = monotonic()

    def show(steps: int, text: str) -> None:
        nonlocal last
        now = monotonic()
        if now - last >= _SECONDS_BETWEEN_LINES and steps > done:
            last = now
            left = total and timedelta(seconds=round((now - start) / (steps - done) * max(total - steps, 0)))
            print(f"{text}  step {steps}" + (f"/{total}, {left} left" if total else ""), file=sys.stderr, flush=True)

    return show
