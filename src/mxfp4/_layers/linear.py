"""The layer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from mxfp4._core.format import BLOCK, FLOAT_DTYPES, Activations, Rule
from mxfp4._core.rotation import Rotation
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight, check_rotation
from mxfp4._layers import state
from mxfp4._ops import checks, dispatched
from mxfp4._ops.linear import linear
from mxfp4._ops.quantize import pack, quantize


def check_options(activations: object, rule: object, rotation: object) -> None:
    checks.check_activations(activations)
    checks.check_rule(rule)
    check_rotation(rotation)


def autocast(x: Tensor) -> Tensor:
    """x as `torch.nn.Linear` would take it, so that the output has the expected type."""
    if not isinstance(x, Tensor):
        return x
    kind = x.device.type
    if x.dtype in FLOAT_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


class Linear(torch.nn.Module):
    """`torch.nn.Linear` with an MXFP4 weight, for inference.

    A new layer is all zeros, ready for `load_state_dict`. `from_float` quantises an existing one.

    Args:
        in_features: K, a multiple of 32.
        out_features: N.
        bias: whether the layer has one.
        device: where the layer lives. It may be "meta".
        dtype: the type of the bias.
        activations: what the input becomes: "mxfp4" (W4A4), "fp8" (W4A8) or "unquantized" (W4A16).
        rule: the scale rule for quantising the input.
        rotation: "hadamard32" if the weight is rotated, and so the input must be.
    """

    __module__ = "mxfp4.nn"  # pickles name the public path
    _version = state.VERSION

    # The weight's bytes are the buffers _codes and _scales, so that torch counts them, moves them
    # and knows that their addresses are fixed. They are in the device's layout, so their names
    # differ from the state dict's: no loader can then mistake one layout for the other.
    _codes: Tensor
    _scales: Tensor
    _weight: PackedWeight
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activations: Activations = "mxfp4",
        rule: Rule = "even",
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__()
        check_options(activations, rule, rotation)
        if min(in_features, out_features) < 0 or in_features % BLOCK:
            raise ValueError(
                f"cannot make a layer from {in_features} to {out_features} features: neither may "
                f"be negative, and in_features must be a multiple of {BLOCK}"
            )
        self.activations, self.rule = activations, rule
        codes, scales = (
            torch.zeros((out_features, width), dtype=torch.uint8, device=device)
            for width in (in_features // 2, in_features // BLOCK)
        )
        self._hold(MXFP4Tensor(codes, scales, rotation=rotation))
        self._hold_bias(torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        *,
        activations: Activations = "mxfp4",
        rule: Rule = "even",
        rotation: Rotation | None = None,
    ) -> Linear:
        """A quantised copy of `linear`, on its device. `rule` serves the weight and the input."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_float takes a torch.nn.Linear, not {type(linear).__name__}")
        check_options(activations, rule, rotation)
        checks.check_floats("the weight", linear.weight)
        checks.check_blocks("the weight", linear.weight.shape)
        weight = quantize(linear.weight.detach(), rule, rotation=rotation)
        return cls._replacing(linear, weight, activations, rule)

    @classmethod
    def _replacing(
        cls,
        linear: torch.nn.Linear,
        weight: MXFP4Tensor | PackedWeight,
        activations: Activations,
        rule: Rule,
    ) -> Linear:
        """A layer with this weight, and with the bias of `linear`."""
        self = cls(0, 0, bias=False, device="cpu", activations=activations, rule=rule)
        self._hold(weight)
        if linear.bias is not None:
            self._hold_bias(linear.bias.detach().to(weight.device, copy=True))
        return self.train(linear.training)

    def _hold(self, weight: MXFP4Tensor | PackedWeight) -> None:
        self._weight = pack(weight)
        self.out_features, self.in_features = weight.shape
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
        """The weight, [out_features, in_features]."""
        weight = self._weight
        if not self._buffers_were_swapped():
            return weight
        return PackedWeight._wrap(
            self._codes, self._scales, weight.shape, weight._layout, weight.rotation
        )

    def forward(self, x: Tensor) -> Tensor:
        # Module.__getattr__ would cost several times this look-up.
        return self._multiply(x, self._parameters["bias"], None)

    def _epilogue(self, dtype: torch.dtype) -> tuple[Tensor | None, torch.dtype | None]:
        """The `bias` and `out_dtype` of this layer's product, for input of this type."""
        return self.bias, None

    def _multiply(self, x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
        if _is_any_autocast_enabled():
            x = autocast(x)
        if is_dynamo_compiling() or self._buffers_were_swapped():
            # Traced as buffers, or CUDA graphs would copy the weight in before every replay.
            storage = self._codes, self._scales
            return dispatched.linear(
                x, self._weight, bias, self.activations, self.rule, out_dtype, None, None, storage
            )
        return linear(
            x, self._weight, bias, activations=self.activations, rule=self.rule, out_dtype=out_dtype
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activations={self.activations!r}, rule={self.rule!r}, "
            f"rotation={self._weight.rotation!r}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        def sparing_bytes(tensor: Tensor) -> Tensor:
            # Module.type() casts integer buffers too.
            result = fn(tensor)
            was_cast = tensor.dtype == torch.uint8 and result.dtype != torch.uint8
            return tensor.to(result.device) if was_cast else result

        super()._apply(sparing_bytes, recurse)  # type: ignore[no-untyped-call]
        self._hold(self.weight)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(self._weight)  # map_location may have brought it to another kind of device

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(state.entries(prefix, self.weight.unpack()))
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
            weight = state.read(state_dict, prefix, local_metadata, like=self._weight)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
            return
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if weight is None:
            missing_keys += [prefix + state.CODES, prefix + state.SCALES]
        elif local_metadata.get("assign_to_params_buffers"):
            self._hold(weight)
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
        weight = weight.to(self._codes.device)
        codes, scales = self._weight._layout.pack(weight.codes, weight.scales)
        self._codes.copy_(codes)
        self._scales.copy_(scales)
