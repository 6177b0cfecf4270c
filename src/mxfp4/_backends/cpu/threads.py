"""Lends torch's threads to the kernels, and keeps them usable across `fork`."""

import ctypes
import os

import torch

from mxfp4._runtime.torch_libraries import library_torch_calls

# The struct `ThreadPool` of threads.h.
THREAD_POOL = "Qq"
_OMP_PAUSE_SOFT = 1


def _find_torch_parallel_for() -> int:
    library = library_torch_calls("torch_parallel_for")
    return (library and ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value) or 0


_parallel_for = _find_torch_parallel_for()
_openmp = library_torch_calls("omp_pause_resource_all")


def _release_the_pool() -> None:
    """Ends this thread's OpenMP workers. Parent and child then start their own when they need them.

    Otherwise GNU OpenMP waits for ever, in the child, for the workers that the fork left behind.
    That would hang the kernels, and every copy or conversion that torch makes for us.
    """
    if _openmp:
        _openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _leave_the_pool() -> None:
    """Before OpenMP 5 the pool cannot be released, so a child's kernels start their own threads."""
    global _parallel_for
    if not _openmp:
        _parallel_for = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_the_pool, after_in_child=_leave_the_pool)


def thread_pool() -> tuple[int, int]:
    """The fields of a `ThreadPool`, for a call from this thread."""
    return _parallel_for, torch.get_num_threads()
