"""One product of experts. It gathers its operands, and then goes the way of every call."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._backends.call import Call
from mxfp4._core.experts import Stack
from mxfp4._core.format import Activations, Rule
from mxfp4._ops import checks, direct, gradients, prepared


def grouped_linear(
    x: Tensor,
    stack: Stack,
    ids: Tensor,
    activations: Activations,
    rule: Rule,
    backend: str | None,
    out: Tensor | None = None,
) -> Tensor:
    """Each pick's token times its expert, as float32 [T * top_k, N]. Skipped picks get zeros.

    It adds no bias. An `out` is only for calls without gradients, and may keep its skipped rows.
    """
    codes, scales, _, *form = stack
    operands, options = (x, ids, codes, scales), (*form, activations, rule, backend)
    if not is_dynamo_compiling():
        key = x.shape, ids.shape, options, out is None
        if (result := prepared.repeated(key, operands, out)) is not None:
            return result

    tensors = {"x": x, "topk_ids": ids, "the experts' codes": codes, "the experts' scales": scales}
    if direct.needs_operator(tensors, can_record=out is None):
        sums: Tensor = torch.ops.mxfp4.grouped_linear(*operands, *options)
        return sums if out is None else out.copy_(sums)
    checks.check_picks(x, stack, ids)
    checks.check_stacks(stack)
    picks = math.prod(x.shape[:-1]), ids.shape[-1], x.dtype, activations, rule, ids.dtype
    call = Call.grouped(stack._replace(bias=None), x.device, *picks)
    record = gradients.recorder(call, backend) if checks.wants_gradient(x) else None
    return prepared.run_first(key, call, operands, call.out_shape, out, backend, record)
