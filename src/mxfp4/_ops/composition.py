"""Lets torch do the steps of a call that a back end declines.

    x -> norm -> rotation -> int8 -> product and bias -> gate -> residual -> out

A back end takes an unbroken run of these steps round the product. Where torch has steps left to do
after it, the back end writes float32, so that the result is still rounded only once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mxfp4._backends.call import WEIGHT_OPERANDS, Call, Run
from mxfp4._backends.gemm import Epilogue, Gemm, Operand, Prologue
from mxfp4._core.experts import alternate
from mxfp4._core.format import round_to_int8
from mxfp4._core.gates import Gate
from mxfp4._core.norm import normalize
from mxfp4._core.rotation import rotate, rotated_dtype


def _without_norm(gemm: Gemm) -> Gemm:
    if not gemm.prologue.norm:
        return gemm
    prologue = replace(gemm.prologue, norm=None)
    return replace(gemm, x=replace(gemm.x, is_strided=False), prologue=prologue)


def _without_rotation(gemm: Gemm) -> Gemm:
    if not gemm.prologue.rotation:
        return gemm
    x = replace(gemm.x, dtype=rotated_dtype(gemm.x.dtype), is_strided=False)
    return replace(gemm, x=x, prologue=replace(gemm.prologue, norm=None, rotation=None))


def _without_int8(gemm: Gemm) -> Gemm:
    """bfloat16 holds the rounded values, so W4A16's product is right for them."""
    if gemm.x.format != "int8":
        return gemm
    return replace(gemm, x=Operand(torch.bfloat16, "unquantized"), prologue=Prologue())


def _with_float32_output(gemm: Gemm, **changes: object) -> Gemm:
    # Sums on their way to 16 bits keep the kernels of 16-bit output, which can be faster.
    is_partial = gemm.epilogue.is_partial or gemm.epilogue.out_dtype != torch.float32
    changes |= {"out_dtype": torch.float32, "is_partial": is_partial, "residual_dtype": None}
    return replace(gemm, epilogue=replace(gemm.epilogue, **changes))  # type: ignore[arg-type]


def _without_residual(gemm: Gemm) -> Gemm:
    return _with_float32_output(gemm) if gemm.epilogue.residual_dtype else gemm


def without_gate(gemm: Gemm) -> Gemm:
    """And so without the residual that comes after it."""
    if not gemm.epilogue.glu:
        return _without_residual(gemm)
    return _with_float32_output(gemm, glu=None, bias_is_halves=False, weight_is_halves=False)


def shares(call: Call) -> Iterator[Call]:
    """What a back end might take of a call, best first. Nothing can come between two products."""
    yield call
    if call.second or call.first.is_backward:
        return
    # In torch the rotation costs most, then the gate, then the norm.
    gemms = [call.first]
    for drop in _without_residual, _without_norm, without_gate, _without_rotation, _without_int8:
        gemms += [drop(gemm) for gemm in gemms]
    yield from (replace(call, first=gemm) for gemm in list(dict.fromkeys(gemms))[1:])


def completed(call: Call, share: Call, run: Run) -> Run:
    """The `Run` of a call, from that of one of its `shares`."""
    whole, taken = call.first, share.first
    if whole.epilogue != taken.epilogue:
        glu = None if taken.epilogue.glu else whole.epilogue.glu
        place = call.operands.index("residual") if whole.epilogue.residual_dtype else None
        run = partial(_run_and_finish, run, taken.outputs, glu, place)
    if whole.x.format != taken.x.format:
        run = partial(_run_on_changed_x, run, round_to_int8)
    if whole.prologue.rotation and not taken.prologue.rotation:
        run = partial(_run_on_changed_x, run, rotate)
    if (norm := whole.prologue.norm) and not taken.prologue.norm:
        run = partial(_run_normalized, run, call.operands.index("gain"), norm.eps)
    return run


def chained(call: Call, first: Run, second: Run) -> Run:
    """The `Run` of a chain, from those of its `links`."""
    names = call.operands
    places = [names.index(name) for name in call.links[0].operands]
    # Both orders are that of `OPERANDS`.
    others = [place for place in range(len(names)) if place not in places]
    shape, dtype = call.links[0].out_shape, call.first.epilogue.out_dtype

    def run(operands: Sequence[Tensor], out: Tensor) -> None:
        first([operands[place] for place in places], gated := out.new_empty(shape, dtype=dtype))
        second([gated, *(operands[place] for place in others)], out)

    return run


def grouped_products(call: Call) -> tuple[Call, Call]:
    """Those of a layer of experts, with no bias. The second takes each pick as a token."""
    first, second = (replace(gemm, epilogue=Epilogue(torch.float32)) for gemm in call.products)
    return Call(first, None, call.top_k, call.ids_dtype), Call(second, None, 1, call.ids_dtype)


def mixed(call: Call, *runs: Run) -> Run:
    """The `Run` of a layer of experts, from those of its `grouped_products`."""
    epilogue, glu = call.first.epilogue, call.first.epilogue.glu
    assert glu

    def run(operands: Sequence[Tensor], out: Tensor) -> None:
        named = dict(zip(call.operands, operands, strict=True))

        def product(index: int, x: Tensor, ids: Tensor) -> Tensor:
            codes, scales, _ = WEIGHT_OPERANDS[index]
            sums = x.new_zeros((ids.numel(), call.products[index].n), dtype=torch.float32)
            runs[index]((x.contiguous(), ids, named[codes], named[scales]), sums)
            return sums

        x, ids, weights = (named[n].view(call.tokens, -1) for n in ("x", "ids", "routing_weights"))
        biases = named.get("bias"), named.get("second_bias")
        layer = call.first.groups, biases, not epilogue.bias_is_halves, glu
        out.view(x.shape).copy_(mixture(x, ids, weights, product, *layer, (gate_picks, sum_picks)))

    return run


def mixture(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    product: Callable[[int, Tensor, Tensor], Tensor],
    count: int,
    biases: tuple[Tensor | None, Tensor | None],
    interleaved: bool,
    glu: Callable[[Tensor, Tensor], Tensor],
    steps: tuple[Callable[..., Tensor], Callable[..., Tensor]],
) -> Tensor:
    """A layer of `count` experts on matrices. `steps` do what `gate_picks` and `sum_picks` do."""
    gate, total = steps
    gated = gate(product(0, x, ids), ids, count, biases[0], interleaved, glu)
    picks = ids.reshape(ids.shape[0] * ids.shape[1], 1)
    return total(product(1, gated.to(x.dtype), picks), ids, weights, count, biases[1])


def is_kept(ids: Tensor, count: int) -> Tensor:
    return (ids >= 0) & (ids < count)


def _biased(sums: Tensor, ids: Tensor, count: int, bias: Tensor | None) -> Tensor:
    if bias is None:
        return sums
    picks = ids.flatten()
    return sums + bias[picks.clamp(0, count - 1)].where(is_kept(picks, count).unsqueeze(1), 0)


def gate_picks(
    sums: Tensor,
    ids: Tensor,
    count: int,
    bias: Tensor | None,
    interleaved: bool,
    glu: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """What follows a mixture's first product. `interleaved` is of the bias."""
    pairs = _biased(sums, ids, count, bias if interleaved or bias is None else alternate(bias))
    return glu(pairs[:, 0::2], pairs[:, 1::2])


def sum_picks(
    sums: Tensor, ids: Tensor, weights: Tensor, count: int, bias: Tensor | None
) -> Tensor:
    """What follows its second."""
    outputs = _biased(sums, ids, count, bias).view(*ids.shape, sums.shape[1])
    return (outputs * weights.where(is_kept(ids, count), 0).unsqueeze(2)).sum(1)


def _run_normalized(
    run: Run, place: int, eps: float, operands: Sequence[Tensor], out: Tensor
) -> None:
    x = normalize(operands[0], operands[place], eps).contiguous()
    run((x, *operands[1:place], *operands[place + 1 :]), out)


def _run_on_changed_x(
    run: Run, change: Callable[[Tensor], Tensor], operands: Sequence[Tensor], out: Tensor
) -> None:
    x, *others = operands
    run((change(x).contiguous(), *others), out)


def _run_and_finish(
    run: Run,
    width: int,
    glu: Gate | None,
    place: int | None,
    operands: Sequence[Tensor],
    out: Tensor,
) -> None:
    """`place` is the residual's among the operands."""
    others = list(operands)
    residual = None if place is None else others.pop(place).view(out.shape)
    run(others, sums := out.new_empty((*out.shape[:-1], width), dtype=torch.float32))
    if glu is None:
        assert residual is not None
        torch.add(sums, residual, out=out)
        return
    factors = glu._factors(sums[..., : width // 2], sums[..., width // 2 :])
    if residual is None:
        torch.mul(*factors, out=out)
    else:
        torch.addcmul(residual, *factors, out=out)
