"""Decides which calls may hand a kernel the addresses of their tensors.

    every operand is plain memory, and nothing is watching   ->  directly to the kernel
    the same, but a gradient is wanted                       ->  likewise, and autograd is told
    a tracer, mode or transform would have to see the call,
      or an operand's memory does not hold its values        ->  through the torch operator
    any other kind of tensor, or one whose memory is gone    ->  refused

Deciding costs more than a launch, so `are_alike` lets later calls like the first skip it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mxfp4._core import torch_internals as internals
from mxfp4._core.memory import check_memory, extent, is_wrapper
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops.checks import wants_gradient

_WATCHERS = internals.dispatch_key_bits(
    "Python",  # dispatch modes, and fake tensors
    "PreDispatch",  # torch.export, and make_fx before autograd
)
# A call for which torch's dispatcher has one of these keys must pass through it.
_DISPATCHED_KEYS = _WATCHERS | internals.dispatch_key_bits(
    "Tracer",  # torch.jit.trace
    "FuncTorchDynamicLayerFrontMode",  # torch.func
    "Batched",  # autograd's own vmap, for Jacobians
    "Functionalize",
    "Negative",  # the memory holds the values' negatives
    "ZeroTensor",
)


def _is_dispatched(keys: int) -> bool:
    return bool(keys & _DISPATCHED_KEYS & ~internals.excluded_dispatch_keys().raw_repr())


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _torch_tensors(operands: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    for name, operand in operands.items():
        if isinstance(operand, MXFP4Tensor | PackedWeight):
            yield f"the codes of {name}", operand._codes
            yield f"the scales of {name}", operand._scales
        elif isinstance(operand, Tensor):
            yield name, operand


def needs_operator(tensors: Mapping[str, object], *, can_record: bool = False) -> bool:
    """Whether a call must go through the operator. Raises if it can take neither route.

    A gradient is reason enough, unless the caller can record the call for autograd itself.
    What is no tensor at all is left to the argument checks.
    """
    if torch.compiler.is_dynamo_compiling():
        return True
    keys = internals.included_dispatch_keys().raw_repr()
    is_watched = keys & _WATCHERS
    for name, tensor in _torch_tensors(tensors):
        foreign = is_wrapper(tensor) and not is_watched and not internals.is_fake(tensor)
        if foreign or tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} must be an ordinary dense tensor, not a nested, sparse or wrapped one "
                f"({type(tensor).__name__}, {tensor.layout}); convert it first"
            )
        check_memory(name, tensor)
        if internals.is_in_forward_mode() and _has_tangent(tensor):
            raise ValueError(f"{name} has a tangent, but mxfp4 has no forward mode; detach it")
        keys |= internals.dispatch_keys(tensor).raw_repr()
    if _is_dispatched(keys):
        return True
    return not can_record and any(map(wants_gradient, tensors.values()))


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether they can go directly to a kernel that has no operator. It refuses nothing."""
    if torch.compiler.is_dynamo_compiling() or internals.is_in_forward_mode():
        return False
    keys = internals.included_dispatch_keys().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
                return False
            keys |= internals.dispatch_keys(tensor).raw_repr()
    return not _is_dispatched(keys)


def are_alike(tensors: Mapping[str, Tensor]) -> tuple[str, dict[str, Any]]:
    """A test that variables of these names can go directly to a kernel, because these tensors have.

    It is a Python expression, with its globals. It compares classes, types, devices, sizes, strides
    and dispatch keys, the thread's included.
    """
    # Torch's guard fails if it is given one tensor twice, as when x is also the residual.
    first_names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    aliases = {name: first for name, t in tensors.items() if (first := first_names[id(t)]) != name}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in aliases}
    conditions = [
        *(f"{name} is {first}" for name, first in aliases.items()),
        f"guard({', '.join(tensors)})",
        f"not (count_modes() or {internals.IS_IN_FORWARD_MODE})",  # which the guard is blind to
        *(f"len({name}.untyped_storage()) >= {extent(t)}" for name, t in tensors.items()),
    ]
    if any(tensor.requires_grad for tensor in tensors.values()):
        conditions.append(f"is_grad_enabled() is {torch.is_grad_enabled()}")
    return " and ".join(conditions), {
        "guard": internals.tensor_guard(*tensors.values()),
        "count_modes": internals.count_dispatch_modes,
        "forward_ad": forward_ad,
        "is_grad_enabled": torch.is_grad_enabled,
    }
