"""Measures the table in docs/gfx950.md. `python -m tests.backends.gfx950.table` writes it there."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

import mxfp4
from mxfp4._backends.gfx950 import chip
from mxfp4._core.integers import ceil_div
from tests.backends.gfx950 import machine
from tests.backends.installing import installed
from tests.support import RANKED_SHAPES, answer, assert_right

DOCUMENT = Path(__file__).parents[3] / "docs" / "gfx950.md"
_BETWEEN_MARKS = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_HEADINGS = (
    "| M, N, K | Launches | Workgroups by waves | VGPRs | SGPRs | LDS, KiB | Occupancy "
    "| Requested, KiB | Minimum, KiB | Ratio | Requests a weight byte |\n"
    "|---|---|---|---|---|---|---|---|---|---|---|\n"
)
_SIMD_REGISTERS, _SIMD_WAVES = 512, 8


class Measurement(NamedTuple):
    launches: list
    least_bytes: int  # reading each operand once, and writing the result
    weight_requests: torch.Tensor  # for each byte of codes and scales


def measure(hip, m, n, k):
    """Runs a product through the planner's choice, and checks it."""
    x = torch.randn(m, k).bfloat16()
    q = mxfp4.quantize(torch.randn(n, k), backend="reference")
    weight = mxfp4.pack(q)
    hip.launches.clear()
    out = mxfp4.linear(x, weight, backend="gfx950")
    assert_right(out, answer(x, q))

    def requests(tensor):
        first = tensor.data_ptr()
        regions = (launch.memory.region(first, first + tensor.nbytes) for launch in hip.launches)
        return torch.from_numpy(sum(region.requests_by_byte() for region in regions))

    counts = torch.cat([requests(weight._codes), requests(weight._scales)])
    return Measurement(list(hip.launches), x.nbytes + q.nbytes + out.nbytes, counts)


def occupancy(kernel, threads):
    """The waves that a SIMD can hold, in whole workgroups."""
    waves = threads // chip.LANES
    by_registers = (
        min(_SIMD_WAVES, _SIMD_REGISTERS // kernel.vector_registers) * chip.SIMDS // waves
    )
    by_lds = chip.LDS_BYTES // max(1, kernel.lds_bytes)
    return ceil_div(min(by_registers, by_lds) * waves, chip.SIMDS)


def row(hip, shape):
    launches, least, weight_requests = measure(hip, *shape)
    requested = sum(each.memory.bytes_loaded + each.memory.bytes_stored for each in launches)
    per_launch = (
        lambda each: f"`{each.kernel.name}`",
        lambda each: f"{each.workgroups} by {each.threads // chip.LANES}",
        lambda each: each.kernel.metadata[".vgpr_count"],
        lambda each: each.kernel.metadata[".sgpr_count"],
        lambda each: f"{each.kernel.lds_bytes / 1024:.1f}",
        lambda each: occupancy(each.kernel, each.threads),
    )
    cells = [
        ", ".join(map(str, shape)),
        *("<br>".join(str(cell(each)) for each in launches) for cell in per_launch),
        f"{requested / 1024:,.0f}",
        f"{least / 1024:,.0f}",
        f"{requested / least:.2f}",
        str(int(weight_requests.max())),
    ]
    return f"| {' | '.join(cells)} |\n"


def main():
    with machine.emulated_hip() as hip, installed(machine.EmulatedGfx950()):
        table = _HEADINGS + "".join(row(hip, shape) for shape in RANKED_SHAPES)
    DOCUMENT.write_text(_BETWEEN_MARKS.sub(table, DOCUMENT.read_text("utf-8")), "utf-8")
    print(table, end="")


if __name__ == "__main__":
    main()
