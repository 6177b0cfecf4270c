"""Keeps the paths that release 0.1.0 wrote into pickles.

A pickle names each class and function by the module that defined it. The old modules are stood in
for here, and each imports its successor only when a pickle asks for one of its names.
"""

import importlib
import sys
from types import ModuleType

from mxfp4 import _ops
from mxfp4._ops.linear import linear
from mxfp4._ops.quantize import pack, quantize

# The old module, the one that took its place, and the names that a user's objects could hold.
_MOVES = (
    ("mxfp4._tensor", "mxfp4", ("MXFP4Tensor", "PackedWeight")),
    ("mxfp4._transformers", "mxfp4._integrations.transformers", ()),
    (
        "mxfp4._transformers.quantizer",
        "mxfp4._integrations.transformers.quantizer",
        ("_Quantize", "_Quantizer"),
    ),
    ("mxfp4.nn._linear", "mxfp4.nn", ("Linear",)),
    ("mxfp4.nn._parallel", "mxfp4._layers.parallel", ("_ColumnShard", "_RowShard")),
    ("mxfp4.nn._selection", "mxfp4._layers.selection", ("Report",)),
)


def _stand_in(old: str, new: str, names: tuple[str, ...]) -> ModuleType:
    def look_up(name: str) -> object:
        # Tools probe every loaded module for attributes, and that must import nothing.
        if name not in names:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return getattr(importlib.import_module(new), name)

    module = ModuleType(old)
    vars(module)["__getattr__"] = look_up
    return module


sys.modules.update({old: _stand_in(old, new, names) for old, new, names in _MOVES})
# `_ops` was the module that defined these. Two of them now hide a submodule of the same name, which
# `from mxfp4._ops.linear import ...` still reaches.
vars(_ops).update(linear=linear, pack=pack, quantize=quantize)
