"""What the benchmark times: our product, its peers and the read floor."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mxfp4
from mxfp4 import leaderboard
from mxfp4._backends import candidates
from mxfp4._backends.gemm import Gemm
from mxfp4._core.format import Activations
from mxfp4._ops.planning import likely_kernels
from mxfp4._runtime.builders import fill_cache
from mxfp4._tools.bench import cublas_fp8, humming_peer, read_floor
from mxfp4._tools.bench.clocks import Product
from mxfp4._tools.bench.entries import Entry, Inputs, over_copies
from mxfp4._tools.bench.suites import Shape

OURS = {"mxfp4": "mxfp4", "fp8": "mxfp4 W4A8", "unquantized": "mxfp4 W4A16"}
BASELINE = "torch bf16"
FLOOR = "read floor"

_ACTIVATIONS = {
    "mxfp4": "quantised to 4 bits in each call (W4A4)",
    "fp8": "quantised to FP8 in each call",
    "unquantized": "left in bf16",
}


@dataclass(frozen=True)
class Contestant:
    name: str
    prepare: Callable[[Any], Entry]  # from its workload's `inputs`
    activations: Activations | None  # which product it must give. None if it computes nothing
    meaning: str = ""  # for the legend
    rounds_to_fp8: bool = False  # whether it rounds x first, with scales of its own choosing
    # Compiles for all shapes before any is timed, and returns the errors of those that failed.
    build: Callable[[Any, torch.device], dict[Any, BaseException]] | None = None

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS["mxfp4"])

    @property
    def flag_name(self) -> str:
        return self.name.lower().replace(" ", "-")


def _ours(activations: Activations, out_dtype: torch.dtype | None, inputs: Inputs) -> Entry:
    weight, backend = inputs.weight, inputs.setting.backend
    copies = inputs.copies(weight.nbytes)
    layout = candidates(backend, weight.device)[0].layout

    def with_a_new_copy() -> Product:
        packed = mxfp4.PackedWeight._pack(weight, layout)
        return lambda x: mxfp4.linear(
            x, packed, activations=activations, out_dtype=out_dtype, backend=backend
        )

    is_the_task = activations == "mxfp4" and not backend and not out_dtype
    if not (weight.device.type == "cuda" and is_the_task and leaderboard._takes(*weight.shape)):
        return Entry([with_a_new_copy() for _ in copies])
    # Where it can, the GPU is timed through the leaderboard's entry point, on its tensors.
    b = weight.dequantize()
    tasks: list[tuple[Tensor, ...]] = [(b, *leaderboard._task_weights(weight)) for _ in copies]
    products = over_copies(lambda *task: leaderboard.custom_kernel(task), tasks)
    return Entry(products, eager=with_a_new_copy())


def _torch(dtype: torch.dtype, inputs: Inputs) -> Entry:
    weight = inputs.weight.dequantize(dtype)
    copies = inputs.copies(weight.nbytes)
    products = over_copies(torch.nn.functional.linear, [(weight.clone(),) for _ in copies])
    return Entry(products, x_dtype=dtype)


def _read_floor(inputs: Inputs) -> Entry:
    weight = inputs.weight
    words = weight.nbytes // read_floor.WORD_BYTES
    buffer = torch.cat([weight.codes.flatten(), weight.scales.flatten()])
    buffer = buffer[: words * read_floor.WORD_BYTES]
    read = read_floor.reader(words, weight.device)
    copies = inputs.copies(weight.nbytes)
    return Entry(over_copies(lambda x, copy: read(copy), [(buffer.clone(),) for _ in copies]))


def _aiter(inputs: Inputs) -> Entry:
    """The leaderboard's baseline: aiter's Triton quantiser, its shuffle and its product."""
    import aiter
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    def product(x: Tensor, weight_codes: Tensor, weight_scales: Tensor) -> object:
        codes, scales = dynamic_mxfp4_quant(x)
        codes, scales = (
            codes.view(weight_codes.dtype),
            e8m0_shuffle(scales).view(weight_scales.dtype),
        )
        return aiter.gemm_a4w4(
            codes, weight_codes, scales, weight_scales, dtype=torch.bfloat16, bpreshuffle=True
        )

    leaderboard._check_sizes(*inputs.weight.shape)
    _, codes, scales = leaderboard._task_weights(inputs.weight)

    def copy(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8).clone().view(tensor.dtype)

    copies = inputs.copies(inputs.weight.nbytes)
    return Entry(over_copies(product, [(copy(codes), copy(scales)) for _ in copies]))


def _has_amds_aiter() -> bool:
    """Not our drop-in, which may answer to the same name."""
    try:
        import aiter
    except Exception as error:  # an aiter that is there but broken gets a note in the report
        return not (isinstance(error, ModuleNotFoundError) and error.name == "aiter")
    return not aiter.__name__.startswith(mxfp4.__name__)


def _build_ours(
    mode: Activations, out_dtype: torch.dtype | None, shapes: list[Shape], device: torch.device
) -> dict[Shape, BaseException]:
    """Any error is left for the call that meets it."""
    layout = candidates(None, device)[0].layout
    dense = partial(Gemm.dense, device=device, layout=layout, activations=mode, out_dtype=out_dtype)
    fill_cache(kernel for shape in shapes for kernel in likely_kernels(dense(*shape)))
    return {}


def ours(mode: Activations, float32_output: bool = False) -> Contestant:
    name, out_dtype = OURS[mode], None
    meaning = f"this library: 4-bit weights, and activations {_ACTIVATIONS[mode]}"
    if float32_output:
        name, meaning = f"{name} float32", f"as {name}, with float32 output and not bf16"
        out_dtype = torch.float32
    prepare, build = partial(_ours, mode, out_dtype), partial(_build_ours, mode, out_dtype)
    return Contestant(name, prepare, mode, meaning, build=build)


def _humming(name: str, x_type: str, mode: str) -> Contestant:
    return Contestant(
        name,
        partial(humming_peer.prepare, x_type),
        "unquantized",
        f"humming-kernels: 4-bit weights, and activations {_ACTIVATIONS[mode]}",
        rounds_to_fp8=x_type == humming_peer.FP8,
        build=partial(humming_peer.build, x_type),
    )


def humming_peers(device: torch.device) -> dict[str, Contestant]:
    """By humming's name for the activations' type. There are none unless it can run."""
    if device.type != "cuda" or not importlib.util.find_spec("humming"):
        return {}
    return {
        humming_peer.BF16: _humming("humming W4A16", humming_peer.BF16, "unquantized"),
        humming_peer.FP8: _humming("humming W4A8", humming_peer.FP8, "fp8"),
    }


def peers(device: torch.device) -> list[Contestant]:
    """What our product can be compared with on this device."""
    meaning = "torch's linear on the weights expanded to bf16, which is cuBLAS on an NVIDIA GPU"
    found = [Contestant(BASELINE, partial(_torch, torch.bfloat16), "unquantized", meaning)]
    if device.type == "cpu":  # where it is the faster of the two, unless the CPU multiplies bf16
        prepare, meaning = partial(_torch, torch.float32), "torch's linear, all in float32"
        found.append(Contestant("torch fp32", prepare, "unquantized", meaning))
    if cublas_fp8.runs_on(device):
        meaning = f"weights expanded to FP8, and activations {_ACTIVATIONS['fp8']}"
        found.append(
            Contestant("cuBLAS FP8", cublas_fp8.prepare, "unquantized", meaning, rounds_to_fp8=True)
        )
    found += humming_peers(device).values()
    if device.type == "cuda" and torch.version.hip and _has_amds_aiter():
        meaning = f"AMD's library: 4-bit weights, and activations {_ACTIVATIONS['mxfp4']}"
        found.append(Contestant("aiter", _aiter, "mxfp4", meaning))
    meaning = "no product: only reading the 4-bit weights, which is about the least one can take"
    return [*found, Contestant(FLOOR, _read_floor, None, meaning)]
