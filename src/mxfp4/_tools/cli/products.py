"""How `tune` and `info` name a product, beyond its shape, and show a plan."""

import argparse
from collections.abc import Mapping

import torch

from mxfp4._backends import candidates
from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import ACTIVATIONS
from mxfp4._tools.bench.suites import Shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        default="mxfp4",
        help="W4A4, W4A8 or W4A16 (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=list(DTYPES),
        default="bf16",
        help="of the activations and the output (default: %(default)s)",
    )


def default_device() -> torch.device:
    gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")


def gemm_for(shape: Shape, options: argparse.Namespace) -> Gemm:
    """With a packed weight, on the default device."""
    device, dtype = default_device(), DTYPES[options.dtype]
    layout = candidates(None, device)[0].layout
    return Gemm.dense(*shape, device, layout, dtype, options.activations)


def describe(backend: str, plan: Mapping[str, object]) -> str:
    settings = " ".join(f"{name}={value}" for name, value in plan.items())
    return f"{backend} ({settings or 'its only plan'})"
