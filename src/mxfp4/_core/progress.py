"""Shows on standard error how far a long job has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mxfp4._core.text import printable

Show = Callable[[float, str], None]  # takes the share that is done, and what was done last

_SLACK = 1e-9  # in floats, k / n * n can fall just short of k


@contextmanager
def showing_progress(title: str, log_lines: int = 10) -> Iterator[Show]:
    """A bar on a terminal. A log cannot redraw one, so it gets at most `log_lines` lines.

    A line that is printed to `sys.stderr` meanwhile appears above the bar. The bar is redrawn only
    when it is told of progress, so no thread of its own disturbs a job that takes timings.
    """
    from rich.console import Console  # here, to keep `import mxfp4` quick
    from rich.markup import escape
    from rich.progress import Progress

    console, logged = Console(stderr=True), 0
    is_log = not console.is_terminal
    with Progress(console=console, transient=True, auto_refresh=False, disable=is_log) as bar:
        task = bar.add_task(title, total=1)

        def show(share: float, text: str) -> None:
            nonlocal logged
            description = escape(f"{title}: {printable(text)}")
            bar.update(task, completed=share, description=description, refresh=True)
            if is_log and (step := int(share * log_lines + _SLACK)) > logged:
                logged = step
                print(f"[{share:4.0%}] {printable(text)}", file=sys.stderr)

        yield show
