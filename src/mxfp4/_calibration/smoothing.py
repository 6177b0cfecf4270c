"""Moves the scale of a stage's input channels into its weights, out of whatever made the input.

No architecture is assumed. Each way to do it is tried with random factors, and kept only if the
float block computes what it did before.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from mxfp4._calibration.batches import Call, first_tensor
from mxfp4._calibration.layers import matrix, watching
from mxfp4._calibration.structure import Stage
from mxfp4._layers.replacement import is_experts

_LARGEST_FACTOR = 16.0
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Link:
    """Column j of the stage is fed by row `rows[j]` of the source, in proportion."""

    stage: Stage
    source: str
    rows: Tensor
    is_norm: bool
    offset: float = 0.0  # some norms multiply by their weight plus one

    def _source_tensors(self, block: Module) -> list[tuple[Tensor, float]]:
        source = block.get_submodule(self.source)
        weight = source.get_parameter("weight").detach() if self.is_norm else matrix(source).T
        bias = getattr(source, "bias", None)
        return [(weight, self.offset), *([(bias.detach(), 0)] if isinstance(bias, Tensor) else [])]

    def row_count(self, block: Module) -> int:
        return self._source_tensors(block)[0][0].shape[-1]

    def apply(self, block: Module, factors: Tensor) -> None:
        """Divides each row of the source by its factor, and multiplies the columns it feeds."""
        for tensor, offset in self._source_tensors(block):
            tensor.add_(offset).div_(factors).sub_(offset)
        for name in self.stage.layers:
            matrix(block.get_submodule(name)).mul_(factors[self.rows])

    def trial_factors(self, block: Module) -> Tensor:
        """Powers of two, which change no rounding."""
        generator = torch.Generator().manual_seed(0)
        draws = torch.randint(-2, 3, (self.row_count(block),), generator=generator, device="cpu")
        return self._only_where_it_feeds(torch.exp2(draws.float()).to(self.rows.device))

    def _only_where_it_feeds(self, factors: Tensor) -> Tensor:
        result = torch.ones_like(factors)
        result[self.rows] = factors[self.rows]
        return result

    def factors(self, block: Module, inputs: Tensor, weights: Tensor, strength: float) -> Tensor:
        """From the mean squares of each column's inputs and of its weights."""
        totals = inputs.new_zeros(2, self.row_count(block), device="cpu")
        totals.index_add_(1, self.rows.cpu(), torch.stack((inputs, weights)).cpu())  # in order
        totals = totals.to(self.rows.device)
        logs = (totals + 1e-6 * totals.mean(1, keepdim=True)).log()
        ratios = (logs[0] - logs[1]) * strength / 2
        factors = (ratios - ratios[self.rows].mean()).exp().nan_to_num(1)
        return self._only_where_it_feeds(factors.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR))


def _candidates(block: Module, stage: Stage, layers: Collection[str]) -> Iterator[Link]:
    reader = matrix(block.get_submodule(stage.layers[0]))
    k = reader.shape[1]
    columns = torch.arange(k, device=reader.device)
    for name in stage.sources:
        source = block.get_submodule(name)
        weight = source._parameters.get("weight")
        if weight is not None and weight.shape == (k,):
            yield from (Link(stage, name, columns, True, offset) for offset in (0.0, 1.0))
        elif name in layers and not is_experts(source):
            # In a fused layer, values and `up` come last.
            if (n := len(matrix(source))) >= k:
                yield Link(stage, name, columns + n - k, False)
            # Several query heads may share each value head.
            parent = block.get_submodule(name.rpartition(".")[0])
            width, sharing = (getattr(parent, a, 0) for a in ("head_dim", "num_key_value_groups"))
            if width and sharing > 1 and k % (width * sharing) == 0 and n >= k // sharing:
                rows = columns // (width * sharing) * width + columns % width
                yield Link(stage, name, rows + n - k // sharing, False)


def agree(actual: object, expected: object, start: Tensor | None = None) -> bool:
    """Whether two outputs are the same, for each token, beside what they add to `start`."""
    ours, theirs = first_tensor(actual), first_tensor(expected)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    ours, theirs = ours.float(), theirs.float()
    added = theirs - start if start is not None and start.shape == theirs.shape else theirs
    gaps = (ours - theirs).where(ours != theirs, 0)  # logits may be infinite
    sizes = added.nan_to_num(0, 0, 0).norm(dim=-1)
    return bool((gaps.norm(dim=-1) <= _TOLERANCE * sizes).all())


def find_links(
    block: Module, stages: list[Stage], call: Call, shared: Collection[str]
) -> list[Link]:
    """At most one for each stage. `shared` names modules whose parameters are used elsewhere."""
    layers = [name for stage in stages for name in stage.layers]
    # Every other reader is watched too: a short call can hide its effect, as a sparse indexer's.
    owners = [name for name, module in block.named_modules() if module._parameters]

    def run() -> tuple[object, dict[str, Tensor]]:
        outputs: dict[str, Tensor] = {}

        def see(name: str, _: object, output: object) -> None:
            if (tensor := first_tensor(output)) is not None:
                outputs[name] = tensor.clone()

        with watching(block, owners, see):
            return call.run(block), outputs

    def holds(link: Link) -> bool:
        factors = link.trial_factors(block)
        link.apply(block, factors)
        actual, outputs = run()
        link.apply(block, 1 / factors)
        others = (name for name in expected_outputs if name != link.source)
        return agree(actual, expected, call.hidden) and all(
            agree(outputs.get(name), expected_outputs[name]) for name in others
        )

    expected, expected_outputs = run()
    links = []
    for stage in stages:
        if not is_experts(block.get_submodule(stage.layers[0])):
            candidates = (c for c in _candidates(block, stage, layers) if c.source not in shared)
            if link := next(filter(holds, candidates), None):
                links.append(link)
    return links
