"""Lets the emulator use CPU tensors as device memory."""

import contextlib
import weakref

import pytest
import torch

from mxfp4._runtime import launcher
from tests.backends.gfx950.emulator import Memory


def bytes_of(tensor):
    """A numpy view from a tensor's first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first, size = tensor.storage_offset() * tensor.itemsize, (last + 1) * tensor.itemsize
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return whole[first : first + size].numpy()


@contextlib.contextmanager
def poisoned_allocations():
    """New tensors hold NaN or 255, and never the right answer that an earlier call left."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def addressed_tensors():
    """Yields a function that maps each tensor whose address was taken, if it is still alive.

    A kernel that is given the address of a freed temporary so finds nothing there.
    """
    tensors, data_ptr = weakref.WeakValueDictionary(), torch.Tensor.data_ptr

    def recording_data_ptr(tensor):
        tensors[id(tensor)] = tensor
        return data_ptr(tensor)

    def memory():
        mapped = Memory()
        for tensor in list(tensors.values()):
            if tensor.numel() and not tensor.is_meta:  # a model's skeleton may await collection
                mapped.map(bytes_of(tensor))
        return mapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "data_ptr", recording_data_ptr)
        patch.setattr(launcher, "POOLS_SCRATCH", False)  # so that each buffer has its own bounds
        yield memory
