"""What the layers share: a packed weight and a bias, as torch expects a module to hold them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._layers import state
from mxfp4._ops.quantize import pack


def zero_weight(
    shape: tuple[int, ...], device: torch.device | str | int | None, rotation: Rotation | None
) -> MXFP4Tensor:
    *leading, k = shape
    codes, scales = (
        torch.zeros((*leading, k // per), dtype=torch.uint8, device=device) for per in (2, BLOCK)
    )
    return MXFP4Tensor(codes, scales, rotation=rotation)


class WeightHolder(torch.nn.Module):
    _version = state.VERSION

    # The weight's bytes are the buffers _codes and _scales, so that torch counts them, moves them
    # and knows that their addresses are fixed. They are in the device's layout, so their names
    # differ from the state dict's: no loader can then mistake one layout for the other.
    _codes: Tensor
    _scales: Tensor
    _weight: PackedWeight
    _dtype = torch.bfloat16  # what the weight's type would be, were it still floats
    bias: torch.nn.Parameter | None
    _replaces_floats = False  # if not, the model's own code made the layer
    # mxfp4.nn sets this, since the code that knows other libraries lies above this package.
    _guard_libraries: ClassVar[Callable[[], None]]

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)  # and not torch.nn.Linear's, which would make a weight
        WeightHolder._guard_libraries()

    def _hold(self, weight: MXFP4Tensor | PackedWeight) -> None:
        self._weight = pack(weight)
        self._weight._dtype = self._dtype
        self.register_buffer("_codes", self._weight._codes, persistent=False)
        self.register_buffer("_scales", self._weight._scales, persistent=False)

    def _hold_bias(self, bias: Tensor | None) -> None:
        parameter = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", parameter)

    def _buffers_were_swapped(self) -> bool:
        """Offloading hooks, torch.func and torch.export do that without telling the module."""
        weight, buffers = self._weight, self._buffers
        return buffers["_codes"] is not weight._codes or buffers["_scales"] is not weight._scales

    @property
    def weight(self) -> PackedWeight:
        """The packed weight."""
        return self._packed()

    def _packed(self) -> PackedWeight:
        weight = self._weight
        if not self._buffers_were_swapped():
            return weight
        weight = PackedWeight._wrap(
            self._codes, self._scales, weight.shape, weight._layout, weight.rotation
        )
        weight._dtype = self._dtype
        return weight

    @property
    def _saved_shape(self) -> torch.Size:
        return self._weight.shape

    def _as_saved(self) -> MXFP4Tensor:
        """The weight as a state dict has it."""
        return self._packed().unpack()

    def _as_held(self, saved: MXFP4Tensor) -> PackedWeight:
        """The inverse of `_as_saved`."""
        return pack(saved)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> WeightHolder:
        def sparing_bytes(tensor: Tensor) -> Tensor:
            # Module.type() casts integer buffers too.
            result = fn(tensor)
            was_cast = tensor.dtype == torch.uint8 and result.dtype != torch.uint8
            return tensor.to(result.device) if was_cast else result

        super()._apply(sparing_bytes, recurse)  # type: ignore[no-untyped-call]
        self._dtype = fn(self._codes.new_empty(0, dtype=self._dtype)).dtype
        self._hold(self._packed())
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_weight": self._packed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        WeightHolder._guard_libraries()
        self._hold(self._weight)  # map_location may have brought it to another kind of device

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(state.entries(prefix, self._as_saved()))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ours = {prefix + key for key in state.KEYS}
        others = {key: value for key, value in state_dict.items() if key not in ours}
        try:
            form = self._saved_shape, self._weight.rotation
            weight = state.read(state_dict, prefix, local_metadata, *form)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
            return
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if weight is None:
            missing_keys += [prefix + state.CODES, prefix + state.SCALES]
        elif local_metadata.get("assign_to_params_buffers"):
            self._hold(self._as_held(weight))
        else:
            self._overwrite(weight, prefix)

    def _overwrite(self, weight: MXFP4Tensor, prefix: str) -> None:
        """Copies in place, because captured graphs hold the buffers' addresses."""
        if self._codes.is_meta and not weight.codes.is_meta:
            warnings.warn(
                f"{prefix}{state.CODES} is not loaded, because the layer is on the meta device; "
                "pass assign=True, or call to_empty() first",
                stacklevel=2,
            )
            return
        held = self._as_held(weight.to(self._codes.device))
        if held._layout is not self._weight._layout:  # an offloader has moved the buffers
            held = PackedWeight._pack(held.unpack(), self._weight._layout)
        self._codes.copy_(held._codes)
        self._scales.copy_(held._scales)
