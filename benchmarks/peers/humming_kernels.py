"""humming-kernels as a peer. `x_type` is humming's name for the type that it multiplies x in."""

import functools
import importlib
import importlib.util
import json
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import mxfp4
from mxfp4._core.format import BLOCK
from mxfp4._tools.bench.clocks import Product
from mxfp4._tools.bench.entries import ACTIVATIONS_ARE, Contestant, Entry
from mxfp4._tools.bench.moe_workload import MoeWorkload
from mxfp4._tools.bench.suites import Shape
from mxfp4._tools.bench.workload import Workload

BF16, FP8 = "bfloat16", "float8e4m3"

_MODES = {BF16: ("humming W4A16", "unquantized"), FP8: ("humming W4A8", "fp8")}
_SERIAL_BUILDS = "HUMMING_DISABLE_PARALLEL_BUILD"
_UNIT_SCALE = 127


@functools.cache
def _import() -> None:
    # The import would start background builds that disturb the timings. Left set, the same
    # variable would make it compile its quantisers one at a time.
    was_set = _SERIAL_BUILDS in os.environ
    os.environ.setdefault(_SERIAL_BUILDS, "1")
    try:
        nvrtc = importlib.import_module("humming.utils.nvrtc")
    finally:
        if not was_set:
            del os.environ[_SERIAL_BUILDS]

    # Its compiler is a child process, in which pip's NVRTC needs help to find its own companion.
    folder = os.path.dirname(nvrtc.get_nvrtc_library_path())
    search_path = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if path]
    if folder not in search_path:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([*search_path, folder])


def new_layer(x_type: str, weight: mxfp4.MXFP4Tensor, bias: Tensor | None = None) -> Any:
    """Dense for a weight [N, K], and grouped for [E, N, K]."""
    _import()
    from humming.layer import HummingLayer

    with weight.device:
        layer = HummingLayer(
            shape_n=weight.shape[-2],
            shape_k=weight.shape[-1],
            num_experts=weight.shape[0] if len(weight.shape) > 2 else None,
            has_bias=bias is not None,
            weight_config={"quant_method": "mxfp4"},
            input_config={"dtype": x_type},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
    tensors = {"weight": weight.codes, "weight_scale": weight.scales}
    layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})  # it copies
    layer.transform()
    return layer


def _tuning(layer: Any, m: int) -> str:
    """Its own choice of tiles for this M, with dependent launch, which makes it faster."""
    from humming.tune import get_heuristics_config

    # Given no M, it spends a second making the same choice for every M.
    return json.dumps(get_heuristics_config(layer.humming_config, m) | {"use_pdl": True})


def prepare(x_type: str, workload: Workload) -> Entry:
    layers = [new_layer(x_type, workload.weight) for _ in workload.copies(workload.weight.nbytes)]
    tuning = functools.cache(functools.partial(_tuning, layers[0]))

    def product(layer: Any) -> Product:
        return lambda x: layer(x, tuning_config=tuning(x.shape[0]), use_pdl=True)

    return Entry([product(layer) for layer in layers])


def _blank_weight(n: int, k: int, device: torch.device) -> mxfp4.MXFP4Tensor:
    codes = torch.zeros(n, k // 2, dtype=torch.uint8, device=device)
    return mxfp4.MXFP4Tensor(codes, codes.new_full((n, k // BLOCK), _UNIT_SCALE))


def _compile_quantizer(config: Any, x: Tensor) -> None:
    """For every M at this K. It does nothing where x is not quantised."""
    from humming.forward import may_process_input

    may_process_input(config, x, use_pdl=True)


def _compile_gemm(config: Any, tuning: str, device: torch.device) -> None:
    from humming.kernel.humming import HummingKernel

    HummingKernel.prepare_kernels(config.to_str(), None, tuning, device)


def build(x_type: str, shapes: list[Shape], device: torch.device) -> dict[Shape, BaseException]:
    """Compiles the shapes' kernels on every core, since each takes seconds. Returns what failed."""
    layer_for = functools.cache(lambda n, k: new_layer(x_type, _blank_weight(n, k, device)))
    quantizers: dict[int, Future[None]] = {}
    gemms: dict[tuple[int, int, str], Future[None]] = {}
    needs: dict[Shape, list[Future[None]]] = {}
    failures: dict[Shape, BaseException] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # the compiler is a child process
        for m, n, k in shapes:
            try:
                layer = layer_for(n, k)
                config, tuning = layer.humming_config, _tuning(layer, m)
            except Exception as error:
                failures[m, n, k] = error
                continue
            if k not in quantizers:
                x = torch.zeros(1, k, dtype=torch.bfloat16, device=device)
                quantizers[k] = pool.submit(_compile_quantizer, config, x)
            if (n, k, tuning) not in gemms:
                gemms[n, k, tuning] = pool.submit(_compile_gemm, config, tuning, device)
            needs[m, n, k] = [quantizers[k], gemms[n, k, tuning]]
    for shape, jobs in needs.items():
        for job in jobs:
            if failure := job.exception():
                failures[shape] = failure
    return failures


def _prepare_experts(x_type: str, layer: MoeWorkload) -> Entry:
    from . import _humming_moe  # its glue needs Triton

    return _humming_moe.prepare(x_type, layer)


def _x_types(device: torch.device) -> list[str]:
    return list(_MODES) if device.type == "cuda" and importlib.util.find_spec("humming") else []


def _dense(x_type: str) -> Contestant:
    name, mode = _MODES[x_type]
    return Contestant(
        name,
        functools.partial(prepare, x_type),
        "unquantized",
        f"humming-kernels: 4-bit weights, and activations {ACTIVATIONS_ARE[mode]}",
        rounds_to_fp8=x_type == FP8,
        build=functools.partial(build, x_type),
    )


def _experts(x_type: str) -> Contestant:
    peer, prepare = _dense(x_type), functools.partial(_prepare_experts, x_type)
    meaning = f"{peer.meaning}, with fused glue and its fastest settings"
    return replace(peer, prepare=prepare, meaning=meaning, build=None)


def dense(device: torch.device) -> list[Contestant]:
    return [_dense(x_type) for x_type in _x_types(device)]


def experts(device: torch.device) -> list[Contestant]:
    return [_experts(x_type) for x_type in _x_types(device)]
