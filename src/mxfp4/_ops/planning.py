"""Turns a checked call into a function that launches it, on the back end that suits it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from mxfp4._backends import candidates, first_able
from mxfp4._backends.base import Backend, first_accepted
from mxfp4._backends.call import TOKEN_OPERANDS, Call, Run
from mxfp4._backends.gemm import Prologue
from mxfp4._backends.tuning import dispatch
from mxfp4._core.errors import PostponedError
from mxfp4._core.rotation import rotate, rotated_dtype
from mxfp4._runtime.program import Kernel

# Experts work through a longer batch in pieces.
SCRATCH_BYTES = 1 << 29


class Choice(NamedTuple):
    backend: Backend
    call: Call  # as it sees it
    plan: Any

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.backend.kernels(self.call, self.plan)


def _is_offered(backend: Backend, call: Call) -> bool:
    return next(backend.plans(call), None) is not None


def as_seen_by(backend: Backend, call: Call) -> Call:
    """A back end that cannot rotate x gets it rotated. Nothing can come between two products."""
    gemm = call.first
    if not gemm.prologue.rotation or call.second or _is_offered(backend, call):
        return call
    x = replace(gemm.x, dtype=rotated_dtype(gemm.x.dtype), is_strided=False)
    return replace(call, first=replace(gemm, x=x, prologue=Prologue()))


def piece_tokens(backend: Backend, call: Call) -> int:
    """The most tokens that it is given at once."""
    if not call.second:
        return call.tokens
    return max(1, SCRATCH_BYTES // (call.top_k * backend.pick_scratch_bytes(call)))


def _backends_for(call: Call, name: str | None) -> list[Backend]:
    """A back end moves to the front if it was measured to beat the usual first choice."""
    backends = candidates(name, call.device)
    found = ((b, dispatch.find(b, as_seen_by(b, call))) for b in backends if name is None)
    times = {backend: tuned.record.microseconds for backend, tuned in found if tuned}
    if times and next(b for b in backends if _is_offered(b, as_seen_by(b, call))) in times:
        fastest = min(times, key=times.__getitem__)
        backends.sort(key=lambda backend: backend is not fastest)
    return backends


def first_choice(call: Call, name: str | None = None) -> Choice:
    """What `prepare` will take, unless a build fails."""

    def choose(backend: Backend) -> Choice | None:
        plan = next(dispatch.plans(backend, seen := as_seen_by(backend, call)), None)
        return None if plan is None else Choice(backend, seen, plan)

    return first_able(_backends_for(call, name), choose, name)


def prepare(call: Call, name: str | None) -> tuple[Run, bool]:
    """Also says whether the result may be kept. If not, a faster back end awaits its check."""
    may_be_kept = True

    def prepare_on(backend: Backend) -> Run | None:
        nonlocal may_be_kept
        try:
            return _prepare_on(backend, call)
        except PostponedError:
            may_be_kept = False
            raise

    if call.is_empty:
        return partial(_run_empty, call), True
    return first_able(_backends_for(call, name), prepare_on, name), may_be_kept


def _prepare_on(backend: Backend, call: Call) -> Run | None:
    if (seen := as_seen_by(backend, call)) is not call:
        run = _prepare_on(backend, seen)
        return run and partial(_run_rotated, run)
    if call.tokens > (step := piece_tokens(backend, call)):
        sizes = {step, call.tokens % step} - {0}
        runs = {n: run for n in sizes if (run := _prepare_on(backend, call.with_tokens(n)))}
        return partial(_run_in_pieces, call, runs) if runs.keys() == sizes else None
    return first_accepted(dispatch.plans(backend, call), partial(backend.prepare, call))


def _run_rotated(run: Run, operands: Sequence[Tensor], out: Tensor) -> None:
    x, *others = operands
    run((rotate(x).contiguous(), *others), out)


def _run_in_pieces(
    call: Call, runs: dict[int, Run], operands: Sequence[Tensor], out: Tensor
) -> None:
    for first in range(0, call.tokens, step := max(runs)):
        piece = [
            tensor.view(call.tokens, -1)[first : first + step] if name in TOKEN_OPERANDS else tensor
            for name, tensor in zip(call.operands, operands, strict=True)
        ]
        runs[len(piece[0])](piece, out.view(call.out_shape)[first : first + step])


def _run_empty(call: Call, operands: Sequence[Tensor], out: Tensor) -> None:
    if "bias" in call.operands and not call.has_picks:
        out.copy_(operands[call.operands.index("bias")])
    else:
        out.zero_()
