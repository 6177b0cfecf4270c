"""What the benchmark times: our product, its peers and the read floor."""

import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import mxfp4
from mxfp4 import leaderboard
from mxfp4._backends import candidates
from mxfp4._core.format import Activations
from mxfp4._tools.bench import clocks, read_floor
from mxfp4._tools.bench.clocks import Call

OURS: dict[Activations, str] = {"mxfp4": "mxfp4", "unquantized": "mxfp4 W4A16"}
BASELINE = "torch bf16"
FLOOR = "read floor"


@dataclass(frozen=True)
class Setting:
    backend: str | None = None  # ours, or None for the fastest
    outliers: bool = False  # whether a few channels of x are far larger than the rest
    dram: bool = False  # whether a CPU is also timed with the weights out of its caches


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    weight: mxfp4.MXFP4Tensor
    setting: Setting

    def copies(self, weight_bytes: int) -> range:
        if self.x.is_cuda:
            return range(clocks.copies_needed(weight_bytes))
        return range(clocks.dram_copies_needed(weight_bytes) if self.setting.dram else 1)


@dataclass(frozen=True)
class Entry:
    calls: list[Call]  # one for each copy of the weights
    eager: Call | None = None  # what the host clock times, if not the first of `calls`


@dataclass(frozen=True)
class Contestant:
    name: str
    prepare: Callable[[Inputs], Entry]
    activations: Activations | None  # which product it must give. None if it computes nothing

    @property
    def is_ours(self) -> bool:
        return self.name in OURS.values()


def _ours(activations: Activations, inputs: Inputs) -> Entry:
    x, weight, backend = inputs.x, inputs.weight, inputs.setting.backend
    copies = inputs.copies(weight.nbytes)
    layout = candidates(backend, x.device)[0].layout

    def with_a_new_copy() -> Call:
        packed = mxfp4.PackedWeight._pack(weight, layout)
        return partial(mxfp4.linear, x, packed, activations=activations, backend=backend)

    is_the_task = activations == "mxfp4" and not backend and leaderboard._takes(*weight.shape)
    if not (x.is_cuda and is_the_task):
        return Entry([with_a_new_copy() for _ in copies])
    # Where it can, the GPU is timed through the leaderboard's entry point, on its tensors.
    b = weight.dequantize()
    tasks = [(x, b, *leaderboard._task_weights(weight)) for _ in copies]
    calls: list[Call] = [partial(leaderboard.custom_kernel, task) for task in tasks]
    return Entry(calls, eager=with_a_new_copy())


def _torch(dtype: torch.dtype, inputs: Inputs) -> Entry:
    x, weight = inputs.x.to(dtype), inputs.weight.dequantize(dtype)
    linear = torch.nn.functional.linear
    return Entry([partial(linear, x, weight.clone()) for _ in inputs.copies(weight.nbytes)])


def _read_floor(inputs: Inputs) -> Entry:
    weight = inputs.weight
    words = weight.nbytes // read_floor.WORD_BYTES
    buffer = torch.cat([weight.codes.flatten(), weight.scales.flatten()])
    buffer = buffer[: words * read_floor.WORD_BYTES]
    read = read_floor.reader(words, weight.device)
    return Entry([partial(read, buffer.clone()) for _ in inputs.copies(weight.nbytes)])


def _humming(inputs: Inputs) -> Entry:
    # Its import would start background builds that disturb the timings.
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config
    from humming.utils.nvrtc import get_nvrtc_library_path

    # Its compiler is a child process, in which pip's NVRTC needs help to find its own companion.
    folder = os.path.dirname(get_nvrtc_library_path())
    search_path = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if path]
    if folder not in search_path:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([*search_path, folder])

    x, weight = inputs.x, inputs.weight
    calls: list[Call] = []
    tuning = None
    for _ in inputs.copies(weight.nbytes):
        layer = HummingLayer(
            shape_n=weight.shape[0],
            shape_k=weight.shape[1],
            weight_config={"quant_method": "mxfp4"},
            input_config={"dtype": "bfloat16"},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        ).to(x.device)
        # It repacks in place.
        tensors = {"weight": weight.codes.clone(), "weight_scale": weight.scales.clone()}
        layer.load_from_tensors(tensors)
        layer.transform()
        if tuning is None:
            # Its own choice of tiles for this M, with dependent launch, which makes it faster.
            choices = get_heuristics_config(layer.humming_config)
            chosen = next(c for low, high, c in choices if low < len(x) and not 0 < high < len(x))
            tuning = json.dumps(chosen | {"use_pdl": True})
        calls.append(partial(layer, x, tuning_config=tuning, use_pdl=True))
    return Entry(calls)


def _aiter(inputs: Inputs) -> Entry:
    """The leaderboard's baseline: aiter's Triton quantiser, its shuffle and its product."""
    import aiter
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    def product(weight_codes: Tensor, weight_scales: Tensor) -> object:
        codes, scales = dynamic_mxfp4_quant(inputs.x)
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
    return Entry([partial(product, copy(codes), copy(scales)) for _ in copies])


def _has_amds_aiter() -> bool:
    """Not our drop-in, which may answer to the same name."""
    try:
        import aiter
    except Exception as error:  # an aiter that is there but broken gets a note in the report
        return not (isinstance(error, ModuleNotFoundError) and error.name == "aiter")
    return not aiter.__name__.startswith(mxfp4.__name__)


def available(device: torch.device, modes: Sequence[Activations] = ("mxfp4",)) -> list[Contestant]:
    """Our product in each of `modes`, and then what it is compared with."""
    contestants = [Contestant(OURS[mode], partial(_ours, mode), mode) for mode in modes]
    contestants.append(Contestant(BASELINE, partial(_torch, torch.bfloat16), "unquantized"))
    if device.type == "cpu":  # where it is the faster of the two, unless the CPU multiplies bf16
        contestants.append(Contestant("torch fp32", partial(_torch, torch.float32), "unquantized"))
    if device.type == "cuda" and importlib.util.find_spec("humming"):
        contestants.append(Contestant("humming W4A16", _humming, "unquantized"))
    if device.type == "cuda" and torch.version.hip and _has_amds_aiter():
        contestants.append(Contestant("aiter", _aiter, "mxfp4"))
    return [*contestants, Contestant(FLOOR, _read_floor, None)]
