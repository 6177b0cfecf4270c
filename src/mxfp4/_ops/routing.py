"""Decides which calls may hand a kernel the addresses of their tensors.

    every operand is plain memory, and nothing is watching   ->  directly to the kernel
    a tracer, mode or transform would have to see the call,
      a gradient is wanted,
      or an operand's memory does not hold its values        ->  through the torch operator
    any other kind of tensor, or one whose memory is gone    ->  refused

Deciding costs more than a launch, so `recognizer` lets later calls like the first skip it.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from mxfp4._core.memory import check_memory, extent, is_wrapper
from mxfp4._ops.checks import wants_gradient
from mxfp4._runtime.torch_internals import tensor_guard

Recognizer = Callable[[tuple[Tensor, ...]], bool]  # of as many as it was made from

# A call for which torch's dispatcher has one of these keys must pass through it.
_DISPATCHED_KEYS = (
    DispatchKey.Python,  # dispatch modes, and fake tensors
    DispatchKey.PreDispatch,  # torch.export, and make_fx before autograd
    torch._C._dispatch_key_parse("Tracer"),  # torch.jit.trace
    DispatchKey.FuncTorchDynamicLayerFrontMode,  # torch.func
    DispatchKey.Functionalize,
    DispatchKey.Negative,  # the memory holds the values' negatives
    DispatchKey.ZeroTensor,
)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def needs_operator(tensors: Mapping[str, object]) -> bool:
    """Whether a call must go through the operator. Raises if it can take neither route.

    What is no tensor at all is left to the argument checks.
    """
    if torch.compiler.is_dynamo_compiling():
        return True
    keys = torch._C._dispatch_tls_local_include_set()
    is_watched = keys.has(DispatchKey.Python) or keys.has(DispatchKey.PreDispatch)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            continue
        foreign = is_wrapper(tensor) and not is_watched and not is_fake(tensor)
        if foreign or tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} must be an ordinary dense tensor, not a nested, sparse or wrapped one "
                f"({type(tensor).__name__}, {tensor.layout}); convert it first"
            )
        check_memory(name, tensor)
        if forward_ad._current_level >= 0 and _has_tangent(tensor):
            raise ValueError(f"{name} has a tangent, but mxfp4 has no forward mode; detach it")
        keys |= torch._C._dispatch_keys(tensor)
    keys -= torch._C._dispatch_tls_local_exclude_set()
    return any(map(keys.has, _DISPATCHED_KEYS)) or any(map(wants_gradient, tensors.values()))


def recognizer(tensors: tuple[Tensor, ...]) -> Recognizer:
    """A test for tensors that can go directly to a kernel because these have, and are like them.

    It compares classes, types, devices, sizes, strides and dispatch keys, the thread's included.
    """
    # The guard is blind to dispatch modes and to tangents. A loop would cost every eager call.
    conditions = [
        "are_alike(*tensors)",
        "not (count_modes() or forward_ad._current_level >= 0)",
        *(
            f"len(tensors[{index}].untyped_storage()) >= {extent(tensor)}"
            for index, tensor in enumerate(tensors)
        ),
    ]
    if any(tensor.requires_grad for tensor in tensors):
        conditions.append("not is_grad_enabled()")
    scope = {
        "are_alike": tensor_guard(*tensors),
        "count_modes": torch._C._len_torch_dispatch_stack,
        "forward_ad": forward_ad,
        "is_grad_enabled": torch.is_grad_enabled,
    }
    recognizes: Recognizer = eval(f"lambda tensors: {' and '.join(conditions)}", scope)
    return recognizes
