"""Time the candidate plans for some shapes, and store the winners for later calls."""

import argparse
import statistics
from dataclasses import asdict

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from mxfp4._backends import BACKENDS, candidates
from mxfp4._backends.base import Backend
from mxfp4._backends.tuning import file
from mxfp4._tools import tuning_search as search
from mxfp4._tools.bench.run import WrongResultError
from mxfp4._tools.cli import products
from mxfp4._tools.cli.arguments import UsageError, add_shapes, check_writable, parse_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser)
    products.add_arguments(parser)
    parser.add_argument("--backend", choices=list(BACKENDS), help="tune only this one")
    parser.add_argument(
        "--candidates",
        type=int,
        default=16,
        metavar="COUNT",
        help="how many plans of each back end to try (default: %(default)s)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace a tuning file that cannot be read"
    )


def _backends(name: str | None) -> list[Backend]:
    try:
        backends = candidates(name, products.default_device())
    except ValueError as error:
        raise UsageError(str(error).partition(";")[0]) from None
    return backends[:-1] or backends  # the reference is the judge, and competes only if alone


def _check_file(force: bool) -> None:
    path = file.location()
    path.parent.mkdir(parents=True, exist_ok=True)
    check_writable("the tuning file", path)
    try:
        file.read(path)
    except file.TuningFileError as error:
        if not force:
            raise UsageError(
                f"{error}; pass --force to replace it, or name another in MXFP4_TUNING_FILE"
            ) from None


def run(options: argparse.Namespace) -> None:
    if options.candidates < 1:
        raise UsageError(f"--candidates must be at least 1, not {options.candidates}")
    gemms = [products.gemm_for(shape, options) for shape in parse_shapes(options.shapes)]
    backends = _backends(options.backend)
    _check_file(options.force)
    path, device = file.location(), file.device_key(products.default_device())
    entrants = {p: search.candidates(p, backends, options.candidates) for p in gemms}

    table = Table("M x N x K", "untuned µs", "tuned µs", "ratio", "winner", title=device)
    ratios = []
    console = Console(stderr=True, highlight=False, markup=False)
    with Progress(console=console, auto_refresh=False) as progress:
        task = progress.add_task("", total=sum(map(len, entrants.values())))
        for gemm in gemms:
            shape = f"{gemm.m}x{gemm.n}x{gemm.k}"
            progress.update(task, description=shape, refresh=True)
            outcomes = []
            for outcome in search.measure(gemm, entrants[gemm]):
                outcomes.append(outcome)
                progress.update(task, advance=1, refresh=True)
                if outcome.fault:
                    name, plan = outcome.candidate.backend.name, asdict(outcome.candidate.plan)
                    console.print(f"{shape}: {products.describe(name, plan)} {outcome.fault}")
            records = search.winners(gemm, outcomes)
            if not records:
                raise WrongResultError(f"every plan for {shape} was discarded")
            file.add(path, device, records, options.force)  # so that an interruption loses little

            best, untuned = records[0], outcomes[0].microseconds
            cells = ["failed", f"{best.microseconds:.2f}", ""]
            if untuned:
                ratios.append(untuned / best.microseconds)
                cells[0], cells[2] = f"{untuned:.2f}", f"{ratios[-1]:.2f}"
            table.add_row(shape, *cells, products.describe(best.backend, best.plan))
    if ratios:
        table.add_row("geomean", "", "", f"{statistics.geometric_mean(ratios):.2f}")
    Console(highlight=False).print(table)
    print(f"Stored in {path}")
