"""The MXFP4 part of AMD's aiter, on any device. After `install()`, `import aiter` gives this."""

import importlib.util
import sys

from mxfp4.compat.aiter import ops, utility
from mxfp4.compat.aiter.ops.gemm_op_a4w4 import gemm_a4w4, gemm_a4w4_asm
from mxfp4.compat.aiter.ops.quant import QuantType, get_triton_quant, per_1x32_f4_quant_hip
from mxfp4.compat.aiter.utility import dtypes

__all__ = [
    "QuantType",
    "dtypes",
    "gemm_a4w4",
    "gemm_a4w4_asm",
    "get_triton_quant",
    "install",
    "ops",
    "per_1x32_f4_quant_hip",
    "utility",
]

_ALIAS = "aiter"


def _modules_under(package: str) -> list[str]:
    return [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]


def install(force: bool = False) -> bool:
    """Makes `import aiter` resolve to this package in this process, and says whether it now does.

    A real aiter, imported or only installed, is left alone unless `force` is set.
    """
    present = sys.modules.get(_ALIAS)
    if present is sys.modules[__name__]:
        return True
    if not force and (present or importlib.util.find_spec(_ALIAS)):
        return False
    for name in _modules_under(_ALIAS):
        del sys.modules[name]
    for name in _modules_under(__name__):
        sys.modules[_ALIAS + name.removeprefix(__name__)] = sys.modules[name]
    sys.modules[f"{_ALIAS}.dtypes"] = dtypes
    return True
