"""The scratch memory of a bound program."""

import itertools

import pytest
import torch

from mxfp4._runtime import launcher
from mxfp4._runtime.program import Kernel, Launch, Program

SCRATCH = {"none": 0, "staged": 1000, "sums": 512, "unused": 0, "flags": 4}


class Stub(Kernel):
    suffix = build = None


@pytest.mark.parametrize(("is_pooled", "allocations"), [(True, 1), (False, 3)])
def test_scratch_buffers_are_apart_aligned_and_allocated(monkeypatch, is_pooled, allocations):
    made, addresses = [], []

    def allocator(shape, dtype, device):
        return lambda: made.append(torch.empty(shape, dtype=dtype)) or made[-1]

    def load(launches, gpu):
        return lambda values, queue: addresses.extend(values)

    monkeypatch.setattr(launcher, "POOLS_SCRATCH", is_pooled)
    monkeypatch.setattr(launcher, "allocator", allocator)
    program = Program((Launch(Stub("stub", ()), tuple(SCRATCH)),), SCRATCH)
    launcher.bind(program, launcher.Entry(()), load, torch.device("cpu"), 0, int)()

    assert len(made) == allocations
    pairs = list(zip(addresses, SCRATCH.values(), strict=True))
    assert [start for start, size in pairs if not size] == [0, 0]
    spans = sorted((start, start + size) for start, size in pairs if size)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    for start, end in spans:
        (owner,) = (t for t in made if t.data_ptr() <= start and end <= t.data_ptr() + len(t))
        assert (start - owner.data_ptr()) % 512 == 0
