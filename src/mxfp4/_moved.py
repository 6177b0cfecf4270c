"""Lets pickles outlive the private modules that define their classes and functions.

A pickle names each by its `__module__`. So one that can be pickled sets that to its public path, or
to this module if it has none. When it moves, only its line in `_HOMES` changes.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from mxfp4 import _ops
from mxfp4._ops.linear import linear
from mxfp4._ops.quantize import pack, quantize

# Each private name that a pickle may hold, and where it is today.
_HOMES = {
    "AbsentTower": "_integrations.transformers.source.model:AbsentTower",
    "CalibratedReport": "_calibration.result:CalibratedReport",
    "Checkpoint": "_checkpoints.checkpoint:Checkpoint",
    "ModuleGate": "_layers.float_experts:ModuleGate",
    "Projection": "_layers.experts:Projection",
    "Report": "_layers.selection:Report",
    "Saver": "_integrations.transformers.saving:Saver",
    "Stored": "_checkpoints.files:Stored",
    "StoredWeight": "_checkpoints.files:StoredWeight",
    "_ColumnShard": "_layers.parallel:_ColumnShard",
    "_DefaultPatterns": "_layers.selection:_DefaultPatterns",
    "_DefaultSkip": "_layers.selection:_DefaultSkip",
    "_FollowTensors": "_moved:_FollowTensors",
    "_Quantize": "_integrations.transformers.loading.quantizer:_Quantize",
    "_Quantizer": "_integrations.transformers.loading.quantizer:_Quantizer",
    "_RowShard": "_layers.parallel:_RowShard",
    "_read_codes": "_checkpoints.gguf_file:_read_codes",
    "_read_other": "_checkpoints.gguf_file:_read_other",
    "_read_scales": "_checkpoints.gguf_file:_read_scales",
    "flatten_input": "_layers.float_head:flatten_input",
    "hide_floats": "_layers.training_readers:hide_floats",
    "refuse_packed": "_layers.state:refuse_packed",
    "show_floats": "_layers.training_readers:show_floats",
    # These are public, but the releases below pickled them under private paths.
    "Linear": "nn:Linear",
    "quantize_model": "nn:quantize_model",
}

# The private modules that released commits wrote into pickles, with the names in each. These lines
# never change. A name that `_HOMES` lacks is one of `mxfp4`'s own. Once a module is deleted it is
# stood in for; while it exists, it must keep its names.
_RELEASED = {
    # c10342b
    "_ops": "linear pack quantize",
    "_tensor": "MXFP4Tensor PackedWeight",
    "_transformers.quantizer": "_Quantize _Quantizer",
    "nn._linear": "Linear",
    "nn._parallel": "_ColumnShard _RowShard",
    "nn._selection": "Report",
    # c10342b and 89fb403
    "_checkpoints.checkpoint": "Checkpoint",
    "_checkpoints.files": "Stored StoredWeight",
    "_checkpoints.gguf_file": "_read_codes _read_other _read_scales",
    "_loading": "from_pretrained load patch_transformers",
    "nn._model": "quantize_model",
    # 89fb403
    "_calibration.result": "CalibratedReport",
    "_integrations.released_states": "_FollowTensors",
    "_integrations.transformers.quantizer": "_Quantize _Quantizer",
    "_integrations.transformers.saving": "Saver",
    "_layers.experts": "Projection",
    "_layers.float_experts": "ModuleGate",
    "_layers.float_head": "flatten_input",
    "_layers.parallel": "_ColumnShard _RowShard",
    "_layers.selection": "Report _DefaultPatterns _DefaultSkip",
    "_layers.warm_up": "warm_up",
    "_ops.linear": "linear",
    "_ops.moe": "moe pack_experts",
    "_ops.quantize": "pack quantize",
}


class _FollowTensors:
    """Takes the place of a `load_state_dict` hook that 89fb403 left on models, and does nothing."""

    def __setstate__(self, state: object) -> None:
        pass

    def __call__(self, *arguments: object) -> None:
        pass


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"mxfp4.{_HOMES[name]}")


class _DeletedModules:
    """The last finder on `sys.meta_path`, so it is asked only for modules that have no file."""

    def find_spec(self, module: str, *_: object) -> ModuleSpec | None:
        if not any(f"mxfp4.{path}.".startswith(f"{module}.") for path in _RELEASED):
            return None
        return ModuleSpec(module, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        package = importlib.import_module("mxfp4")
        for name in _RELEASED.get(module.__name__.removeprefix("mxfp4."), "").split():
            setattr(module, name, __getattr__(name) if name in _HOMES else getattr(package, name))


sys.meta_path.append(_DeletedModules())
# `_ops` is now a package. Two of these hide a submodule of the same name, which
# `from mxfp4._ops.linear import ...` still reaches.
vars(_ops).update(linear=linear, pack=pack, quantize=quantize)
