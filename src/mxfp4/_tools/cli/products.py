"""How `tune` and `info` name a product, beyond its shape, and show a plan."""

import argparse
from collections.abc import Mapping

import torch

from mxfp4._backends import candidates
from mxfp4._backends.base import Problem
from mxfp4._core.format import ACTIVATIONS
from mxfp4._tools.bench.suites import Shape

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        default="mxfp4",
        help="W4A4 or W4A16 (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=list(_DTYPES),
        default="bf16",
        help="of the activations and the output (default: %(default)s)",
    )


def default_device() -> torch.device:
    gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")


def problem_for(shape: Shape, options: argparse.Namespace) -> Problem:
    """With a packed weight, on the default device."""
    device, dtype = default_device(), _DTYPES[options.dtype]
    layout = candidates(None, device)[0].layout
    w4a4 = options.activations == "mxfp4"
    return Problem(*shape, device, layout, dtype, "even" if w4a4 else None, out_dtype=dtype)


def describe(backend: str, plan: Mapping[str, object]) -> str:
    settings = " ".join(f"{name}={value}" for name, value in plan.items())
    return f"{backend} ({settings or 'its only plan'})"
