"""Rounds a weight so that its errors cancel in the model's output.

With D = W - Q, the loss is trace(G D H Dᵀ). H holds the second moments of the layer's input, and G
those of the gradient at its output. Each error is fed into the elements that are still to be
rounded: along its row by H's triangular factor, as in GPTQ, and down its column by G's, as in YAQA.

A tile is one block of 32 columns in one band of rows. It needs the tiles to its left and above it,
so all the tiles on an antidiagonal are rounded together:

    band 0 | 0 1 2 3 4
    band 1 | 1 2 3 4 5
    band 2 | 2 3 4 5 6
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxfp4._calibration.grid import SMALLEST_SCALE, binade, nearest
from mxfp4._core.format import BLOCK

_BANDS = 16
# G's diagonal grows by a share of itself, and by what stands for a share of the mean row's cost.
_GRADIENT_DAMPING, _LEAST_COST = 1.0, 0.1
# A block tries the scale that puts its largest value between this and twice this, and the next up.
_LEAST_REACH = 5.0


@dataclass(frozen=True)
class Factor:
    """Upper triangular U, such that U Uᵀ is a matrix with its rows and columns in `order`."""

    upper: Tensor
    order: Tensor

    @classmethod
    def of(cls, matrix: Tensor, order: Tensor) -> Factor:
        """Raises `torch.linalg.LinAlgError` unless the matrix is positive definite."""
        backwards = order.flip(0)
        matrix = matrix.index_select(0, backwards).gather(1, backwards.expand_as(matrix))
        return cls(torch.linalg.cholesky(matrix, upper=True).T.flip(0, 1), order)


def input_factor(moments: Tensor) -> Factor:
    """Columns that matter most go first, while others can make up for them. Blocks stay whole."""
    powers = moments.diagonal().reshape(-1, BLOCK)
    blocks = powers.sum(1).argsort(descending=True, stable=True)
    within = powers[blocks].argsort(descending=True, stable=True)
    return Factor.of(moments, (blocks[:, None] * BLOCK + within).flatten())


def _output_factor(gradients: Tensor, weight: Tensor) -> Factor:
    """Rows whose errors cost most go first."""
    powers = weight.square().sum(1)
    powers = powers.clamp(min=1e-6 * powers.mean() + 1e-30)
    costs = gradients.diagonal() * powers
    # A head may be idle on the sample, but not on all text. It must not take everyone's errors.
    floor = _LEAST_COST * costs.mean() / powers
    sizes = ((1 + _GRADIENT_DAMPING) * gradients.diagonal() + floor).sqrt()
    correlations = gradients / sizes / sizes[:, None]
    correlations.diagonal().fill_(1)
    factor = Factor.of(correlations, costs.argsort(descending=True, stable=True))
    return Factor(factor.upper * sizes[factor.order, None], factor.order)


def _band_feedback(outputs: Factor, height: int) -> Tensor:
    """How much of each row's error goes to each row of a later band, padded to whole bands."""
    factor, order = outputs.upper, outputs.order
    for start in range(0, len(order), height):
        band = slice(start, start + height)
        factor[:start, band] = torch.linalg.solve_triangular(
            factor[band, band], factor[:start, band], upper=True, left=False
        )
    return pad(factor, (0, -len(order) % height) * 2)


def _round_tiles(
    weights: Tensor, targets: Tensor, feedback: Tensor, pivots: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds tiles [32, tiles, rows] under two scales, and keeps the better for each row.

    Returns the values, and how far each is from its last target. `feedback` is [32, 32, tiles], and
    `pivots` [32, tiles] is the cost of a squared error in each column.
    """
    smaller = binade(targets.abs().amax(0) / _LEAST_REACH).clamp_(min=SMALLEST_SCALE)
    # In units of each scale, so that the loop has only constants.
    scales = torch.stack((smaller, 2 * smaller))
    weights, targets = (each.contiguous()[:, None] / scales for each in (weights, targets))
    shares, columns = feedback.contiguous()[:, :, None, :, None], []
    for column, (weight, target) in enumerate(zip(weights, targets, strict=True)):
        columns.append(nearest(target))
        targets[column + 1 :].addcmul_(shares[column, column + 1 :], weight - columns[-1])
    values = torch.stack(columns)
    misses = targets.sub_(values)
    losses = misses.square().mul_(pivots[:, None, :, None]).sum(0)
    is_smaller = losses[0] <= 4 * losses[1]
    first, second = scales * torch.stack((is_smaller, ~is_smaller))
    values, misses = (
        (each[:, 0] * first).addcmul_(each[:, 1], second) for each in (values, misses)
    )
    return values, misses


def _sweep(weights: Tensor, factor: Tensor, downwards: Tensor | None, height: int) -> Tensor:
    """Rounds transposed weights [E, K, N] whose rows and columns are in order."""
    count, k, n = weights.shape
    diagonal = factor.diagonal(dim1=-2, dim2=-1).clone()
    along, pivots = factor.div_(diagonal[:, None]), (diagonal / diagonal.amax()).square()
    # `carried` is the errors times `along`: what a tile passes on to the bands below it.
    values, errors, carried = (torch.empty_like(weights) for _ in range(3))
    bands = [slice(start, start + height) for start in range(0, n, height)]
    blocks = [slice(start, start + BLOCK) for start in range(0, k, BLOCK)]
    for step in range(len(bands) + len(blocks) - 1):
        tiles = [(blocks[step - i], b) for i, b in enumerate(bands) if 0 <= step - i < len(blocks)]
        own = torch.cat([weights[:, c, r] for c, r in tiles])
        left = torch.cat([along[:, : c.start, c].mT @ errors[:, : c.start, r] for c, r in tiles])
        above = torch.zeros_like(own)
        if downwards is not None:
            above = torch.cat(
                [carried[:, c, : r.start] @ downwards[: r.start, r] for c, r in tiles]
            )
        rounded, misses = _round_tiles(
            own.transpose(0, 1),
            (own + left + above).transpose(0, 1),
            torch.cat([along[:, c, c] for c, _ in tiles]).permute(1, 2, 0),
            torch.cat([pivots[:, c] for c, _ in tiles]).T,
        )
        rounded = rounded.transpose(0, 1)
        results = rounded, own - rounded, misses.transpose(0, 1) - above
        for whole, result in zip((values, errors, carried), results, strict=True):
            for (c, r), tile in zip(tiles, torch.split(result, count), strict=True):
                whole[:, c, r] = tile
    return values


def round_weights(
    weights: Sequence[Tensor], inputs: Sequence[Factor], gradients: Tensor | None = None
) -> list[Tensor]:
    """MXFP4 values for weights [N, K], given each one's H, and perhaps one G [N, N] for all."""
    n = height = len(weights[0])
    rows, downwards = torch.arange(n, device=weights[0].device), None
    if gradients is not None:
        outputs, height = _output_factor(gradients, weights[0]), -(-n // _BANDS)
        rows, downwards = outputs.order, _band_feedback(outputs, height)
    ordered = weights[0].new_zeros(len(weights), weights[0].shape[1], n + -n % height)
    for place, weight, factor in zip(ordered, weights, inputs, strict=True):
        place[:, :n] = weight.index_select(0, rows).T.contiguous().index_select(0, factor.order)
    values = _sweep(ordered, torch.stack([factor.upper for factor in inputs]), downwards, height)
    return [
        each.index_select(0, factor.order.argsort()).T.contiguous().index_select(0, rows.argsort())
        for each, factor in zip(values, inputs, strict=True)
    ]
