"""The cache of prepared calls. No tensor is kept here.

Checks and plans never depend on a tensor's contents, so each kind of call pays for them once. A
caller looks its key up in `calls`, and tries each variant's `repeat`. If none takes the tensors, it
checks them and comes to `run_first`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mxfp4._backends.call import Call, Run
from mxfp4._core.memory import can_write_directly
from mxfp4._core.torch_internals import allocator
from mxfp4._ops import checks, direct, planning, warm_up

_MOST_KINDS = 8192
_MOST_VARIANTS = 8

# Given the operands and `out`, returns the result, or None if they are unlike the first call's.
Repeat = Callable[[Sequence[Tensor], Tensor | None], Tensor | None]
# Has autograd record a call, given its `Run`, the allocator of its result, and each operand.
Record = Callable[..., Tensor]

# Variants of a kind differ in their types, strides or dispatch keys. A key must say whether there
# is an `out`, and must not match for a nested tensor, on which torch's guard aborts the process.
calls: dict[object, tuple[tuple[Repeat, Call | None, Run | None], ...]] = {}


def repeated(key: object, operands: Sequence[Tensor], out: Tensor | None) -> Tensor | None:
    """The result, if a variant takes the tensors. The hottest callers have this loop inline."""
    try:
        variants = calls.get(key, ())
    except TypeError:  # a traced size has no hash
        return None
    for repeat, _, _ in variants:
        if (result := repeat(operands, out)) is not None:
            return result
    return None


def run_first(
    key: object,
    call: Call,
    operands: Sequence[Tensor],
    shape: tuple[int, ...],
    out: Tensor | None,
    backend: str | None,
    record: Record | None = None,
) -> Tensor:
    """For checked operands that need no operator, in the order of `call.operands`.

    If one wants a gradient, there must be a `record` and no `out`.
    """
    if out is not None:
        checks.check_out(out, shape, call.out_dtype, call.device, has_out_dtype=not call.has_picks)
    if warm_up.expected and backend is None:
        warm_up.prepare_if_expected(call)
    known = ((run, True) for _, other, run in calls.get(key, ()) if run and other == call)
    run, may_be_kept = next(known, None) or planning.prepare(call, backend)

    as_given = [
        tensor.is_contiguous() or (name == "x" and call.first.x.is_strided)
        for name, tensor in zip(call.operands, operands, strict=True)
    ]
    start = run if all(as_given) else partial(_run_on_copies, run, as_given)
    new_out = allocator(shape, call.out_dtype, call.device)
    if call.has_picks and not call.second:  # the rows of skipped picks are not written
        new_out = partial(torch.zeros, shape, dtype=call.out_dtype, device=call.device)
    recorded = record and partial(record, start, new_out)
    if may_be_kept:
        _keep(key, _repeat(operands, out, recorded, run=start, new_out=new_out), call, run)
    if recorded:
        return recorded(*operands)
    if out is not None:
        return _write(start, new_out, operands, out)
    start(operands, result := new_out())
    return result


def record_first(
    key: object, operands: Sequence[Tensor], recorded: Callable[..., Tensor]
) -> Tensor:
    """`run_first` for a function of the operands that prepares its own calls."""
    _keep(key, _repeat(operands, None, recorded))
    return recorded(*operands)


def _keep(key: object, repeat: Repeat, call: Call | None = None, run: Run | None = None) -> None:
    if len(calls) >= _MOST_KINDS:
        calls.clear()
    calls[key] = ((repeat, call, run), *calls.get(key, ()))[:_MOST_VARIANTS]


def _run_on_copies(run: Run, as_given: list[bool], operands: Sequence[Tensor], out: Tensor) -> None:
    pairs = zip(operands, as_given, strict=True)
    run([tensor if is_kept else tensor.contiguous() for tensor, is_kept in pairs], out)


def _write(
    run: Run, new_out: Callable[[], Tensor], operands: Sequence[Tensor], out: Tensor
) -> Tensor:
    if can_write_directly(out, operands):
        run(operands, out)
        increment_version(out)
        return out
    run(operands, result := new_out())
    return out.copy_(result)


def _repeat(
    operands: Sequence[Tensor],
    out: Tensor | None,
    recorded: Callable[..., Tensor] | None,
    run: Run | None = None,
    new_out: Callable[[], Tensor] | None = None,
) -> Repeat:
    """Every eager call pays for each line of it, so it is written out, with no loop."""
    tensors = {f"operand_{index}": tensor for index, tensor in enumerate(operands)}
    lines = ["def repeat(operands, out):", f"{', '.join(tensors)} = operands"]
    condition, scope = direct.are_alike(tensors if out is None else {**tensors, "out": out})
    if recorded:
        lines += [f"if {condition}: return recorded(*operands)"]
    elif out is None:
        lines += [f"if {condition}: run(operands, out := new_out()); return out"]
    else:
        lines += [f"if {condition}: return write(run, new_out, operands, out)"]
    scope |= {"run": run, "new_out": new_out, "write": _write, "recorded": recorded}
    exec(compile("\n    ".join(lines), "<mxfp4 call>", "exec"), scope)
    repeat: Repeat = scope.pop("repeat")
    return repeat
