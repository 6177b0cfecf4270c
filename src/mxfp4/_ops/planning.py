"""Turns a checked call into a function that launches it, on the back end that suits it."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from mxfp4._backends import candidates, first_able
from mxfp4._backends.base import Backend, first_accepted, unfused_pick_bytes
from mxfp4._backends.call import TOKEN_OPERANDS, Call, Run
from mxfp4._backends.cpu import Cpu
from mxfp4._backends.fields import unimplemented
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.reference import Reference
from mxfp4._backends.tuning import dispatch
from mxfp4._core.errors import BuildError, PostponedError, RejectedBuildError
from mxfp4._core.experts import ExpertWeights
from mxfp4._ops import composition
from mxfp4._runtime.program import Kernel

# Experts work through a longer batch in pieces.
SCRATCH_BYTES = 1 << 29
_FEW_AND_MANY = 1, 4096
# A CPU has no launches to save, and makes the same passes either way.
_NO_FASTER_THAN_INDUCTOR = Reference.name, Cpu.name


class Choice(NamedTuple):
    backend: Backend
    call: Call  # as it sees it
    plan: Any

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.backend.kernels(self.call, self.plan)


def _is_offered(backend: Backend, call: Call) -> bool:
    return next(backend.plans(call), None) is not None


def _offered_shares(backend: Backend, call: Call) -> Iterator[Call]:
    return (share for share in composition.shares(call) if _is_offered(backend, share))


def _runs_apart(backend: Backend, call: Call) -> bool:
    """Whether torch must come between the experts' two products, for int8 or for the gate."""
    is_layer = call.has_picks and call.second is not None
    return is_layer and unimplemented(call, backend.implements) is not None


def parts_for(backend: Backend, call: Call) -> tuple[Call, ...]:
    return composition.grouped_products(call) if _runs_apart(backend, call) else (call,)


def as_seen_by(backend: Backend, call: Call) -> Call:
    """The best share that the back end takes of the call's first part, or else the call."""
    return next(_offered_shares(backend, parts_for(backend, call)[0]), call)


def piece_tokens(backend: Backend, call: Call) -> int:
    """The most tokens that it is given at once."""
    if not (call.second and call.has_picks):
        return call.tokens
    if _runs_apart(backend, call):
        pick_bytes = unfused_pick_bytes(call.first.k, call.second.k)
    else:
        pick_bytes = backend.pick_scratch_bytes(call)
    return max(1, SCRATCH_BYTES // (call.top_k * pick_bytes))


def unfused_piece_tokens(experts: ExpertWeights, top_k: int) -> int:
    """The same, for the two grouped calls that unfused.py makes."""
    pick_bytes = unfused_pick_bytes(*experts.down.shape[1:])
    return max(1, SCRATCH_BYTES // (max(1, top_k) * pick_bytes))


def _backends_for(call: Call, name: str | None) -> list[Backend]:
    """A back end moves to the front if it was measured to beat the usual first choice."""
    backends = candidates(name, call.device)
    if name or not dispatch.has_records():
        return backends
    found = ((b, dispatch.find(b, as_seen_by(b, call))) for b in backends)
    times = {backend: tuned.record.microseconds for backend, tuned in found if tuned}
    if times and next(b for b in backends if _is_offered(b, as_seen_by(b, call))) in times:
        fastest = min(times, key=times.__getitem__)
        backends.sort(key=lambda backend: backend is not fastest)
    return backends


def first_choice(call: Call, name: str | None = None) -> Choice:
    """What `prepare` will take, unless a build fails."""

    def choose(backend: Backend) -> Choice | None:
        shares = composition.shares(parts_for(backend, call)[0])
        choices = (Choice(backend, s, plan) for s in shares for plan in dispatch.plans(backend, s))
        return next(choices, None)

    return first_able(_backends_for(call, name), choose, name)


def first_choices(call: Call) -> list[Choice]:
    """The same, for a call whose two products may run apart. It then has two."""
    choices = [first_choice(link) for link in call.links]
    if len(parts := parts_for(choices[0].backend, call)) > 1:
        return [first_choice(part) for part in parts]
    if call.is_chain and (plan := next((backend := choices[0].backend).plans(call), None)):
        return [Choice(backend, call, plan)]
    return choices


def fuses(call: Call, tokens: int | None = None, name: str | None = None) -> bool:
    """Whether kernels that beat inductor's would do all of a dense call's norm, gate and residual.

    If the number of tokens may be any, it is enough that they are for few or for many.
    """

    def steps(gemm: Gemm) -> object:
        return gemm.prologue.norm, gemm.epilogue

    sizes = _FEW_AND_MANY if tokens is None else [tokens]
    choices = (first_choice(call.with_tokens(size), name) for size in sizes if size)
    return any(
        choice.backend.name not in _NO_FASTER_THAN_INDUCTOR
        and steps(choice.call.first) == steps(call.first)
        for choice in choices
    )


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

    if call.is_chain:
        return _prepare_chain(call, name)
    if call.is_empty:
        share = call if call.has_picks else Call(composition.without_gate(call.first))
        return composition.completed(call, share, partial(_run_empty, share)), True
    return first_able(_backends_for(call, name), prepare_on, name), may_be_kept


def _prepare_chain(call: Call, name: str | None) -> tuple[Run, bool]:
    """Only the back end that suits its first product may take it whole."""
    if not call.is_empty:
        backend = first_choice(call.links[0], name).backend
        try:
            if run := _prepare_share(backend, call, call):
                return run, True
        except (RejectedBuildError, PostponedError):
            pass
        except BuildError as error:
            if backend.name == name:
                raise
            warnings.warn(f"mxfp4 runs two products apart: {error}", RuntimeWarning, stacklevel=2)
    (first, keeps_first), (second, keeps_second) = (prepare(link, name) for link in call.links)
    return composition.chained(call, first, second), keeps_first and keeps_second


def _prepare_on(backend: Backend, call: Call) -> Run | None:
    if call.tokens > (step := piece_tokens(backend, call)):
        sizes = {step, call.tokens % step} - {0}
        runs = {n: run for n in sizes if (run := _prepare_on(backend, call.with_tokens(n)))}
        return partial(_run_in_pieces, call, runs) if runs.keys() == sizes else None
    if len(parts := parts_for(backend, call)) > 1:
        first, second = (_prepare_on(backend, part) for part in parts)
        return first and second and composition.mixed(call, first, second)
    return first_accepted(_offered_shares(backend, call), partial(_prepare_share, backend, call))


def _prepare_share(backend: Backend, call: Call, share: Call) -> Run | None:
    run = first_accepted(dispatch.plans(backend, share), partial(backend.prepare, share))
    return run and composition.completed(call, share, run)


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
