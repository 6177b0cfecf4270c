"""Measures what `mxfp4 bench` does not, on a GPU: the quantiser, wide rows and memory."""

import argparse
from functools import partial

import torch
from torch import Tensor

import mxfp4
from mxfp4._core.accuracy import TOLERANCES, excess_error
from mxfp4._tools.bench import clocks

SIZE = 8192
MEBIBYTE = 1 << 20
# A block this far below its neighbours is beyond the FP8 rescale.
WIDE_RATIO = 2.0**-30


def normal(rows: int, columns: int = SIZE) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")


def quantizer() -> None:
    x = normal(SIZE)
    copy = 2 * x.nbytes / clocks.graph([partial(torch.empty_like(x).copy_, x)])
    ours = (x.nbytes + mxfp4.quantize(x).nbytes) / clocks.graph([partial(mxfp4.quantize, x)])
    print(f"The quantiser moves {ours / 1e6:.2f} TB/s: {ours / copy:.0%} of a copy's rate.\n")


def checked_time(x: Tensor, weight: mxfp4.MXFP4Tensor) -> float:
    weights = [mxfp4.pack(weight) for _ in range(clocks.copies_needed(weight.nbytes))]
    expected = mxfp4.linear(x, weight, out_dtype=torch.float32, backend="reference")
    if not excess_error(mxfp4.linear(x, weights[0]), expected) <= TOLERANCES["mxfp4"]:
        raise SystemExit("the product is wrong")
    return clocks.graph([partial(mxfp4.linear, x, copy) for copy in weights])


def widened(values: Tensor, rows: slice) -> Tensor:
    """Every other block of these rows shrinks, so that no slice of K escapes."""
    values = values.clone()
    values[rows].view(-1, 2, 32)[:, 0] *= WIDE_RATIO
    return values


def wide_rows() -> None:
    print("| M | No wide row, µs | One token | One feature | Every token |\n|---|---|---|---|---|")
    w = normal(SIZE)
    weight, one = mxfp4.quantize(w), slice(1)
    for m in 16, 1024:
        x = normal(m)
        cases = (
            (x, weight),
            (widened(x, one), weight),
            (x, mxfp4.quantize(widened(w, one))),
            (widened(x, slice(None)), weight),
        )
        print(f"| {m} |", " | ".join(f"{checked_time(*case):.0f}" for case in cases), "|")


def memory() -> None:
    print()
    for n in SIZE, 28672:
        before = torch.cuda.memory_allocated()
        weight = mxfp4.pack(mxfp4.quantize(normal(n)))
        mxfp4.linear(normal(1), weight)  # in case a call kept a copy
        bits = 8 * (torch.cuda.memory_allocated() - before) / (n * SIZE)
        print(f"A packed {n} x {SIZE} weight holds {bits:.3f} bits an element.")
        for m in 16, SIZE:
            x = normal(m)
            for activations in "mxfp4", "unquantized":
                torch.cuda.reset_peak_memory_stats()
                out = mxfp4.linear(x, weight, activations=activations)
                scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
                print(
                    f"  M = {m}, {activations}: {scratch / MEBIBYTE:.2f} MiB of scratch, "
                    f"for {x.nbytes / MEBIBYTE:.2f} MiB of activations"
                )
                del out
        del weight, x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    torch.manual_seed(0)
    quantizer()
    wide_rows()
    memory()


if __name__ == "__main__":
    main()
