"""What the kernels in C++, CUDA and HIP call a description's types, modes and gates."""

import torch

from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._core.gates import Gate

TYPE_NAMES = {
    None: "kNone",
    torch.bfloat16: "kBf16",
    torch.float16: "kFp16",
    torch.float32: "kFp32",
    FP4: "kMxfp4",
}
MODE_NAMES = {"mxfp4": "kMxfp4", "fp8": "kFp8", "unquantized": "kUnquantized", "int8": "kInt8"}
# The kinds that every back end's kernels have.
GATE_NAMES = {
    "swiglu": "kSwiglu",
    "swiglu_step": "kSwigluStep",
    "geglu": "kGeglu",
    "geglu_tanh": "kGegluTanh",
    "situ": "kSitu",
}


def gate_kind(glu: Gate | None) -> str:
    """A kernel with no gate is compiled with SwiGLU's source."""
    return glu._kind if glu else "swiglu"


def gate_constants(glu: Gate | None, no_limit: float) -> dict[str, float]:
    """Those of every kind. A gate's own replace ones that change nothing; a cap of 0 is none."""
    neutral = {"alpha": 1.0, "limit": no_limit, "up_offset": 0.0, "gate_cap": 0.0, "up_cap": 0.0}
    given = {name: getattr(glu, name, None) for name in neutral}
    return neutral | {name: value for name, value in given.items() if value is not None}


def epilogue_macros(gemm: Gemm) -> dict[str, int | str]:
    epilogue = gemm.epilogue
    return {"output": TYPE_NAMES[epilogue.out_dtype], "bias": TYPE_NAMES[epilogue.bias_dtype]}
