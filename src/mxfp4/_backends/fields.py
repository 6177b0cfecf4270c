"""Which fields of a call's description a back end implements.

A back end lists them, and is offered no call that sets any other. So a new field or value is
declined everywhere until a back end names it.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mxfp4._backends.call import Call
from mxfp4._backends.gemm import FP4, Epilogue, Operand, Prologue
from mxfp4._core.format import ACTIVATIONS, FLOAT_DTYPES, STORED_ACTIVATIONS
from mxfp4._core.gates import Gate
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.rotation import HADAMARD

# The values that a field may have besides its default, or None for any.
Fields = Mapping[str, Collection[object] | None]

_PRODUCT: Fields = {
    **dict.fromkeys(("m", "n", "k", "device", "x.rule")),
    "x.dtype": FLOAT_DTYPES,
    "x.format": STORED_ACTIVATIONS,
    "weight.dtype": (FP4,),
    "weight.format": ("mxfp4",),
    "weight.layout": (SHUFFLED,),
    "epilogue.out_dtype": FLOAT_DTYPES,
}
_BIAS: Fields = {"epilogue.bias_dtype": FLOAT_DTYPES}
INT8: Fields = {"x.format": ACTIVATIONS}  # besides the others
ROTATION: Fields = {"prologue.rotation": (HADAMARD,)}

DENSE: Fields = {
    **_PRODUCT,
    **_BIAS,
    "x.dtype": (*FLOAT_DTYPES, FP4),
    **dict.fromkeys(("x.is_strided", "epilogue.is_partial")),
}
NORM: Fields = {"prologue.norm": None}
# A gate's value is its kind, as _core/gates.py names it. `with_gates` allows more kinds.
_GATED: Fields = {"epilogue.glu": ("swiglu",), "epilogue.bias_is_halves": None}
GATE: Fields = {**_GATED, "epilogue.weight_is_halves": None}
RESIDUAL: Fields = {"epilogue.residual_dtype": FLOAT_DTYPES}
FUSED: Fields = {**DENSE, **NORM, **GATE, **RESIDUAL}
_GROUPED: Fields = {**_PRODUCT, **ROTATION, **dict.fromkeys(("groups", "top_k", "ids_dtype"))}
_DOWN: Fields = {**_GROUPED, **_BIAS, "routing_dtype": FLOAT_DTYPES, "ranks": None}
# By the part that a product plays in its call, as `Backend.implements` is.
EXPERTS: Mapping[str, Fields] = {
    "grouped": _GROUPED,
    "gate_up": {**_DOWN, **_GATED},
    "down": _DOWN,
}
_BACKWARD: Fields = {
    **_PRODUCT,
    **ROTATION,
    "x.format": ("unquantized",),
    "direction": ("backward",),
}
BACKWARD: Mapping[str, Fields] = {
    "dense backward": _BACKWARD,
    "grouped backward": {**_BACKWARD, **dict.fromkeys(("groups", "ids_dtype"))},
}


def with_gates(implements: Mapping[str, Fields], kinds: Collection[str]) -> Mapping[str, Fields]:
    """With these kinds of gate, in each part that has a gate."""
    return {
        part: {**fields, "epilogue.glu": tuple(kinds)} if "epilogue.glu" in fields else fields
        for part, fields in implements.items()
    }


def _settings(description: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    """The fields that are not at their defaults, with dotted names."""
    for field in dataclasses.fields(description):
        value = getattr(description, field.name)
        if isinstance(value, Operand | Prologue | Epilogue):
            yield from _settings(value, f"{prefix}{field.name}.")
        elif isinstance(value, Gate):
            yield prefix + field.name, value._kind
        elif field.name not in ("first", "second") and value != field.default:
            yield prefix + field.name, value


def unimplemented(call: Call, implements: Mapping[str, Fields]) -> str | None:
    """The first setting that `implements` lacks, in words."""
    if call.has_picks:
        parts = ["gate_up", "down"] if call.second else ["grouped"]
    else:
        parts = ["chained", "chained"] if call.second else ["dense"]
    for role, gemm in zip(parts, call.products, strict=True):
        part = f"{role} backward" if gemm.is_backward else role
        for name, value in (*_settings(gemm), *_settings(call)):
            allowed = implements.get(part, {}).get(name, ())
            if allowed is not None and value not in allowed:
                return f"a {part} product with {name} = {value}"
    return None
