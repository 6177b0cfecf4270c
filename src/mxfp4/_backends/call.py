"""The description of a call, dense or on experts. It is all that a back end is told when it plans.

    dense      x [M, K] -> first -> out [M, N]
    chain      x [M, H] -> first -> gate -> [M, I] -> second -> out [M, N]
    grouped    x [T, K] -> first -> out [T * top_k, N], in float32
    experts    x [T, H] -> first -> gate -> [T * top_k, I] -> second -> weighted sum -> out [T, H]
    backward   x [M, N] -> first -> out [M, K], dense or with one pick for each row

A *pick* is one token's choice of one expert, and pick j of token t is number t * top_k + j. A
call with picks has a row for each, which it multiplies by that pick's expert. A pick whose id is
outside [0, E) is skipped. It adds nothing to a sum, and its own row of output need not be written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.gemm import Epilogue, Gemm
from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.format import Activations, Rule
from mxfp4._core.gates import is_described
from mxfp4._core.layouts import LAYOUTS

# What each product calls its weight's codes and scales, and its bias.
WEIGHT_OPERANDS = ("codes", "scales", "bias"), ("second_codes", "second_scales", "second_bias")
# The operands with a row for each token.
TOKEN_OPERANDS = "x", "x_scales", "ids", "routing_weights", "residual"
OPERANDS = *TOKEN_OPERANDS, "gain", *WEIGHT_OPERANDS[0], *WEIGHT_OPERANDS[1]

# Takes the tensors that `Call.operands` names, and `out`. All are contiguous, unless x
# `is_strided`. `out` is 16-byte aligned, and overlaps no other.
Run = Callable[[Sequence[Tensor], Tensor], None]


@dataclass(frozen=True)
class Call:
    first: Gemm
    second: Gemm | None = None
    top_k: int = 1
    ids_dtype: torch.dtype | None = None  # None for a dense call
    routing_dtype: torch.dtype | None = None  # of the routing weights, with `second`
    # In expert parallelism, only about one pick in so many is kept. It may steer a plan's speed,
    # but every plan must be right however many are.
    ranks: int = 1

    def __post_init__(self) -> None:
        if not self.second:
            return
        if not self.first.epilogue.glu or self.has_picks != bool(self.routing_dtype):
            raise ValueError("a second product needs a gate, and routing weights for any ids")
        if self.first.epilogue.residual_dtype or self.second.prologue.norm:
            raise ValueError("only a gate can come between two products")

    @classmethod
    def grouped(
        cls,
        stack: Stack,
        device: torch.device,
        tokens: int,
        top_k: int,
        dtype: torch.dtype,
        activations: Activations,
        rule: Rule = "even",
        ids_dtype: torch.dtype = torch.int64,
    ) -> Call:
        groups, n, k = stack.shape
        gemm = Gemm.dense(
            tokens * top_k,
            n,
            k,
            device,
            LAYOUTS[stack.layout],
            dtype,
            activations,
            rule=rule,
            rotation=stack.rotation,
            bias_dtype=None if stack.bias is None else stack.bias.dtype,
            out_dtype=torch.float32,
        )
        return cls(replace(gemm, groups=groups), None, top_k, ids_dtype)

    @classmethod
    def experts(
        cls, experts: ExpertWeights, *options: Any, routing_dtype: torch.dtype = torch.float32
    ) -> Call:
        """`options` are those of `grouped`."""
        gate_up, down, interleaved, glu, ranks = experts
        assert is_described(glu)
        call, second = cls.grouped(gate_up, *options), cls.grouped(down, *options).first
        gate = Epilogue(second.x.dtype, call.first.epilogue.bias_dtype, False, glu, not interleaved)
        first = replace(call.first, epilogue=gate)
        return replace(call, first=first, second=second, routing_dtype=routing_dtype, ranks=ranks)

    @classmethod
    def backward(
        cls,
        stack: Stack,
        device: torch.device,
        rows: int,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        ids_dtype: torch.dtype | None = None,
    ) -> Call:
        """A dense weight is a stack of one, and has no ids."""
        forward = cls.grouped(stack, device, rows, 1, dtype, "unquantized").first
        gemm = replace(forward, epilogue=Epilogue(out_dtype), direction="backward")
        return cls(gemm, ids_dtype=ids_dtype)

    @property
    def products(self) -> tuple[Gemm, ...]:
        return (self.first, self.second) if self.second else (self.first,)

    @property
    def has_picks(self) -> bool:
        return self.ids_dtype is not None

    @property
    def is_chain(self) -> bool:
        return self.second is not None and not self.has_picks

    @property
    def links(self) -> tuple[Call, ...]:
        """A chain as two calls. Any other call is its own only link."""
        return tuple(map(Call, self.products)) if self.is_chain else (self,)

    @property
    def device(self) -> torch.device:
        return self.first.device

    @property
    def tokens(self) -> int:
        return self.first.m // self.top_k

    @property
    def out_shape(self) -> tuple[int, int]:
        return (self.tokens if self.second else self.first.m), self.products[-1].outputs

    @property
    def out_dtype(self) -> torch.dtype:
        return (self.first if self.has_picks else self.products[-1]).epilogue.out_dtype

    @property
    def is_empty(self) -> bool:
        return any(0 in (gemm.m, gemm.n, gemm.k) for gemm in self.products)

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that it takes, in the order of `OPERANDS`."""
        residual, norm = self.products[-1].epilogue.residual_dtype, self.first.prologue.norm
        has = True, not self.first.x.is_float, self.has_picks, self.routing_dtype, residual, norm
        names = [name for name, is_there in zip(OPERANDS, has, strict=False) if is_there]
        for (codes, scales, bias), gemm in zip(WEIGHT_OPERANDS, self.products, strict=False):
            names += (codes, scales, bias) if gemm.epilogue.bias_dtype else (codes, scales)
        return tuple(names)

    def with_tokens(self, tokens: int, top_k: int | None = None) -> Call:
        top_k = top_k or self.top_k
        first, *second = (replace(gemm, m=tokens * top_k) for gemm in self.products)
        return replace(self, first=first, second=second[0] if second else None, top_k=top_k)
