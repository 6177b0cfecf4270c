"""Build a target's kernels into the kernel cache, or a folder. No GPU is needed."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mxfp4._backends import BACKENDS
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gpu import GpuBackend
from mxfp4._backends.moe import Moe
from mxfp4._core import extras
from mxfp4._core.format import ACTIVATIONS, Activations
from mxfp4._core.layouts import PLAIN
from mxfp4._ops.planning import as_seen_by
from mxfp4._runtime import cache
from mxfp4._runtime.builders import fill_cache
from mxfp4._runtime.program import Kernel
from mxfp4._tools.cli.arguments import UsageError, add_shapes, parse_shapes
from mxfp4._tools.cli.products import DTYPES

_GPU = torch.device("cuda")
# Of two back ends for one target, the faster wins.
_TARGETS: dict[str, GpuBackend[Any]] = {
    target: backend
    for backend in reversed(BACKENDS.values())
    if isinstance(backend, GpuBackend)
    for target in backend.targets
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, type=str.lower, choices=sorted(_TARGETS))
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="also write the kernels here; made if missing"
    )
    add_shapes(parser)
    parser.add_argument(
        "--model",
        metavar="PATH",
        help="an MXFP4 checkpoint, whose layers are built for every batch size instead",
    )
    parser.add_argument(
        "--max-tokens",
        type=int,
        default=8192,
        metavar="COUNT",
        help="the largest batch for --model (default: %(default)s)",
    )
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        help="default: the model's own; for shapes, both mxfp4 and unquantized",
    )
    parser.add_argument(
        "--dtype",
        choices=list(DTYPES),
        help="of the activations (default: the model's own, or bf16)",
    )


def _model_products(options: argparse.Namespace, backend: GpuBackend[Any]) -> Iterator[Gemm | Moe]:
    if options.shapes:
        raise UsageError("give either --model or --shapes")
    if options.max_tokens < 1:
        raise UsageError(f"--max-tokens must be at least 1, not {options.max_tokens}")
    extras.require("transformers", "mxfp4 compile --model")
    from mxfp4._integrations.transformers.hub import locate
    from mxfp4._integrations.transformers.products import layer_products
    from mxfp4._integrations.transformers.source import Source

    source, most = Source(locate(options.model, None)), options.max_tokens
    layers = layer_products(source, backend, most, DTYPES.get(options.dtype), options.activations)
    sizes = backend.batch_sizes(most)
    for call in dict.fromkeys(layers):
        yield from [call] if isinstance(call, Moe) else (replace(call, m=m) for m in sizes)


def _shape_products(options: argparse.Namespace) -> list[Gemm]:
    dtype = DTYPES[options.dtype or "bf16"]
    modes: list[Activations]
    modes = [options.activations] if options.activations else ["mxfp4", "unquantized"]
    return [
        Gemm.dense(*shape, _GPU, x_dtype=dtype, activations=mode)
        for shape in parse_shapes(options.shapes)
        for mode in modes
    ]


def _build(backend: GpuBackend[Any], target: str, calls: Sequence[Gemm | Moe]) -> list[Kernel]:
    chip = backend.targets[target]
    # What a plain weight needs, beyond a packed one.
    plain, packed = (Gemm.dense(1, 32, 32, _GPU, layout) for layout in (PLAIN, backend.layout))
    kernels = [*backend.quantize_kernels(chip), *backend.trial_kernels(chip)]
    kernels += backend.likely_kernels(plain, chip)[: -len(backend.likely_kernels(packed, chip))]
    seen = (call if isinstance(call, Moe) else as_seen_by(backend, call) for call in calls)
    by_kernels = {backend.likely_kernels(call, chip): call for call in seen}
    fill_cache([*kernels, *(kernel for likely in by_kernels for kernel in likely)])
    for call in by_kernels.values():
        program = backend.built_program(call, chip)
        kernels += program.kernels if program else ()
    return list(dict.fromkeys(kernels))


def run(options: argparse.Namespace) -> None:
    backend, out = _TARGETS[options.target], options.out
    if out and out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file; name a folder")
    calls = list(_model_products(options, backend) if options.model else _shape_products(options))
    if out:
        out.mkdir(parents=True, exist_ok=True)
    else:
        cache.check_writable()
    kernels = _build(backend, options.target, calls)
    for kernel in kernels:
        code = kernel.build()
        if out:
            (out / kernel.file_name).write_bytes(code)
            print(out / kernel.file_name, flush=True)
    if not out:
        print(f"{len(kernels)} kernels for {options.target} are in the kernel cache")
