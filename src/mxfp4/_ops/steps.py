"""composition.py's `gate_picks` and `sum_picks` as one launch each way, on any GPU with Triton.

Torch does a step, or only its backward pass, wherever something must see the operations in it.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from mxfp4._backends import BACKENDS, candidates, step_trial
from mxfp4._backends.enumerators import GATE_NAMES
from mxfp4._backends.first_use import is_capturing
from mxfp4._backends.step_call import BACKWARD_ENTRY, FORWARD_ENTRY, StepCall
from mxfp4._backends.triton import Triton, step_plans
from mxfp4._core.errors import BuildError, PostponedError
from mxfp4._core.gates import Gate, Glu, is_described
from mxfp4._core.memory import check_memory, dense
from mxfp4._core.torch_internals import allocator
from mxfp4._ops import checks, composition, direct
from mxfp4._runtime.launcher import Bound

_TRIAL_TOKENS = 5

Gradients = tuple[Tensor | None, Tensor | None]  # of the sums and the routing weights


def gate_picks(
    dtype: torch.dtype,
    backend: str | None,
    sums: Tensor,
    ids: Tensor,
    count: int,
    bias: Tensor | None,
    interleaved: bool,
    glu: Glu,
) -> Tensor:
    """The result has the type `dtype`."""
    if is_described(glu) and direct.are_plain(sums):
        others = ids, bias, None
        if step := step_for(sums.shape[1], others, count, dtype, backend, glu, not interleaved):
            return _EagerStep.apply(step, sums, *others)  # type: ignore[no-untyped-call, no-any-return]
    return composition.gate_picks(sums, ids, count, bias, interleaved, glu).to(dtype)


def sum_picks(
    dtype: torch.dtype,
    backend: str | None,
    sums: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    bias: Tensor | None,
) -> Tensor:
    others = ids, bias, weights
    if direct.are_plain(sums) and (step := step_for(sums.shape[1], others, count, dtype, backend)):
        return _EagerStep.apply(step, sums, *others)  # type: ignore[no-untyped-call, no-any-return]
    return composition.sum_picks(sums, ids, weights, count, bias).to(dtype)


class Step(NamedTuple):
    """A call's loaded kernels."""

    call: StepCall
    run_forward: Bound
    run_backward: Bound
    new_out: Callable[[], Tensor]

    def forward(self, operands: Sequence[Tensor | None]) -> Tensor:
        _launch(self.run_forward, operands, out := self.new_out())
        return out

    def backward(self, operands: Sequence[Any], gradient: Tensor) -> Gradients:
        sums, _, _, weights = operands
        for_sums = sums.new_empty(sums.shape)
        for_weights = None if weights is None else weights.new_empty(weights.shape)
        _launch(self.run_backward, operands, gradient, for_sums, for_weights)
        return for_sums, for_weights

    def gradients(self, operands: Sequence[Any], gradient: Tensor) -> Sequence[Tensor | None]:
        """`backward`, as autograd needs it."""
        if (bias := operands[2]) is not None:
            check_memory("the experts' bias", bias)
        if torch.is_grad_enabled() or not direct.are_plain(gradient, *operands):
            return _both_ways_in_torch(self.call, operands, gradient)[1:]
        return self.backward(operands, gradient)

    def both_ways(self, operands: Sequence[Any], gradient: Tensor) -> Sequence[Tensor | None]:
        return self.forward(operands), *self.backward(operands, gradient)


def _launch(run: Bound, operands: Sequence[Tensor | None], *others: Tensor | None) -> None:
    # The list keeps any copies until the launch.
    tensors = [None if tensor is None else dense(tensor) for tensor in (*operands, *others)]
    run(*[0 if tensor is None else tensor.data_ptr() for tensor in tensors])


class _EagerStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *operands: Any) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(*operands)
        return step.forward(operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_sums, for_weights = ctx.step.gradients(ctx.saved_tensors, gradient)
        return None, for_sums, None, None, for_weights


def _both_ways_in_torch(
    call: StepCall, operands: Sequence[Any], gradient: Tensor
) -> Sequence[Tensor | None]:
    """The output, and the `Gradients`. In grad mode those have graphs of their own."""
    sums, ids, bias, weights = operands

    def step(sums: Tensor, *weights: Tensor) -> Tensor:
        if call.glu:
            layer = call.experts, bias, not call.bias_is_halves, call.glu
            return composition.gate_picks(sums, ids, *layer).to(gradient.dtype)
        return composition.sum_picks(sums, ids, weights[0], call.experts, bias).to(gradient.dtype)

    out, gradients = _vjp(step, [sums] if weights is None else [sums, weights], gradient)
    return out, gradients[0], None if weights is None else gradients[1]


def _vjp(
    function: Callable[..., Tensor], inputs: list[Tensor], gradient: Tensor
) -> tuple[Tensor, Sequence[Tensor | None]]:
    # Compiled autograd can trace only torch.func's, but that refuses hooks on saved tensors.
    if torch.compiler.is_dynamo_compiling():
        out, pull_back, *_ = torch.func.vjp(function, *inputs)
        return out, pull_back(gradient)
    with torch.enable_grad():
        # Autograd stops at these views, so it runs no hook of the inputs, nor any path between.
        views = [tensor.view_as(tensor) for tensor in inputs]
        out = function(*views)
    wanted = [view for view in views if view.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, gradient, create_graph=torch.is_grad_enabled()))
    return out.detach(), [next(found) if view.requires_grad else None for view in views]


def step_for(
    n: int,
    others: tuple[Tensor, Tensor | None, Tensor | None],
    count: int,
    dtype: torch.dtype,
    backend: str | None,
    glu: Gate | None = None,
    bias_is_halves: bool = False,
) -> Step | None:
    """For plain sums of `n` columns, and these other operands."""
    ids, bias, weights = others
    if not direct.are_plain(*others) or checks.wants_gradient(bias):
        return None
    # Autograd cannot save a tensor that was made in inference mode. Torch saves neither of these.
    if torch.is_grad_enabled() and any(t is not None and t.is_inference() for t in (bias, weights)):
        return None
    tokens, top_k = ids.shape
    call = StepCall(
        *(tokens, top_k, count, n, dtype, ids.device, ids.dtype),
        None if bias is None else bias.dtype,
        None if weights is None else weights.dtype,
        glu,
        bias_is_halves,
    )
    try:
        return _prepared(BACKENDS[Triton.name], backend, call)
    except PostponedError:
        return None


@functools.lru_cache(maxsize=4096)
def _prepared(triton: Triton, named: str | None, call: StepCall) -> Step | None:
    if 0 in (call.picks, call.n) or (call.glu and call.glu._kind not in GATE_NAMES):
        return None
    if triton not in candidates(named, call.device):
        return None
    return _bind(triton, call) if _passes(triton, call._replace(tokens=_TRIAL_TOKENS)) else None


def _bind(triton: Triton, call: StepCall) -> Step:
    forward, backward = step_plans.programs(call, triton.chip(call.device))
    return Step(
        call,
        triton._bind(forward, call.device, FORWARD_ENTRY),
        triton._bind(backward, call.device, BACKWARD_ENTRY),
        allocator(call.out_shape, call.out_dtype, call.device),
    )


def _expected(call: StepCall, operands: Sequence[Any], gradient: Tensor) -> Sequence[Tensor | None]:
    sums, _, _, weights = operands
    for tensor in sums, weights:
        if tensor is not None:
            tensor.requires_grad_()
    return _both_ways_in_torch(call, operands, gradient)


@functools.cache
def _passes(triton: Triton, trial: StepCall) -> bool:
    """The check runs the very kernels that will serve, so it is cheap enough never to skip."""
    if is_capturing(trial.device):
        raise PostponedError("the check would synchronise")
    if objection := _objection(triton, trial):
        warnings.warn(
            f"mxfp4 cannot use its kernel for the experts' {'gate' if trial.glu else 'sum'}, so "
            f"torch does that step: {objection}",
            RuntimeWarning,
            stacklevel=2,
        )
    return not objection


def _objection(triton: Triton, trial: StepCall) -> str | None:
    try:
        kernels = _bind(triton, trial).both_ways
    except BuildError as error:
        return str(error)
    # Activation checkpointing counts the tensors that are saved, so it must not see these.
    own_hooks = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.no_grad(), own_hooks:
        fault = step_trial.fault(trial, kernels, partial(_expected, trial))
    return fault and f"{fault}. Please report this bug ({triton.environment(trial.device)})"
