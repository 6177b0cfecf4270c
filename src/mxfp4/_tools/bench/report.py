"""Shows results as tables."""

from rich import box
from rich.console import Console
from rich.table import Table

from mxfp4._tools.bench.results import Results
from mxfp4._tools.bench.suites import Shape

CLOCK_TITLES = {
    "graph": "Graph clock: a call in a CUDA graph, weights from HBM",
    "cold": "Cold clock: one eager call after an L2 flush",
    "host": "Host clock: CPU time to queue an eager call",
    "wall": "Wall clock: one call",
    "dram": "DRAM clock: one call, weights from DRAM",
}


def shape_label(shape: Shape | None) -> str:
    return "x".join(map(str, shape)) if shape else "geomean"


def conditions(results: Results) -> str:
    kernel = f", kernel {results.kernel!r}" if results.kernel else ""
    outliers = "; outlier channels" if results.outliers else ""
    return f"{results.hardware}; back end {results.backend!r}{kernel}{outliers}"


def _cell(name: str, row: dict[str, float], subject: str) -> str:
    if name not in row:
        return "-"
    time = f"{row[name]:.2f}" if row[name] < 100 else f"{row[name]:,.0f}"
    return time if name == subject else f"{time} ({row[name] / row[subject]:.2f}x)"


def print_tables(results: Results, console: Console) -> None:
    console.print(conditions(results), markup=False)
    console.print(
        f"Every result was checked. Times are in µs, and (2.00x) is twice {results.subject}'s."
    )
    for clock, columns in results.times.items():
        console.print(f"\n{CLOCK_TITLES[clock]}", style="bold")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("M x N x K", no_wrap=True)
        for name in columns:
            table.add_column(name, justify="right", overflow="fold")
        for shape in [*results.shapes, None]:
            cells = (_cell(name, results.row(clock, shape), results.subject) for name in columns)
            table.add_row(shape_label(shape), *cells, style=None if shape else "bold")
        console.print(table)
    for note in results.notes:
        console.print(f"Left out: {note}", markup=False)
