"""What kernels need of a tensor's memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mxfp4._core.torch_internals import has_storage, is_functorch_wrapped, is_jit_tracing

# What kernels need of an address, for their widest loads and stores.
ALIGNMENT = 16


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a class, such as DTensor or FakeTensor, with no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def extent(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    if tensor.is_contiguous() or 0 in tensor.shape:
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def check_memory(name: str, tensor: Tensor) -> None:
    """Offloaders free a tensor's storage and leave its shape. Even torch crashes on reading one."""
    if torch.compiler.is_dynamo_compiling() or is_wrapper(tensor) or is_jit_tracing():
        return
    if not has_storage(tensor) or is_functorch_wrapped(tensor):
        return
    needed, held = extent(tensor), tensor.untyped_storage().nbytes()
    if needed and held < (needed := needed + int(tensor.storage_offset()) * tensor.itemsize):
        raise ValueError(
            f"the memory of {name} has been freed: {held} bytes are left of the {needed} that it "
            "needs; if it was offloaded, bring it back first"
        )


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is strided or misaligned."""
    if tensor.is_contiguous() and (is_wrapper(tensor) or not tensor.data_ptr() % ALIGNMENT):
        return tensor
    return own_copy(tensor)


def own_copy(tensor: Tensor) -> Tensor:
    check_memory("a tensor", tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


def can_write_directly(out: Tensor, operands: Iterable[Tensor]) -> bool:
    start = out.data_ptr()
    if start % ALIGNMENT or not out.is_contiguous():
        return False
    end = start + out.nbytes
    for tensor in operands:
        first = tensor.data_ptr()
        # A strided tensor may reach anywhere from its first element on.
        if first < end and (start < first + tensor.nbytes or not tensor.is_contiguous()):
            return False
    return True
