"""Calibrates one block.

Two streams of activations run side by side: the float model's, and that of the model as it has been
quantised so far. Each stage is fitted to turn the second's inputs into the first's outputs, so it
makes up for some of the error before it.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from mxfp4._calibration.batches import Batch, Call
from mxfp4._calibration.experts import calibrate_experts
from mxfp4._calibration.fitting import fit, relative_error
from mxfp4._calibration.grid import Mode
from mxfp4._calibration.layers import Mixture, dense_product, matrix
from mxfp4._calibration.moments import Moments, temper
from mxfp4._calibration.result import Outcome
from mxfp4._calibration.shell import Block, dotted
from mxfp4._calibration.stream import Recording, Stream, Visit
from mxfp4._calibration.structure import Stage
from mxfp4._calibration.survey import Survey
from mxfp4._layers.replacement import is_experts

UNSMOOTHED = "not smoothed, since no way was found that leaves the float model unchanged"
# The most that a stream holds of a block's activations, to save computing them again.
_REMEMBERED_BYTES = 1 << 31


def _strength(mode: Mode) -> float:
    """At 0.5, inputs and weights end up equally uneven, which is best if both have four bits."""
    return 0.5 if mode.activations == "mxfp4" else 0.35


def _stacked(module: Module, stage: Stage) -> Tensor:
    return torch.cat([matrix(module.get_submodule(name)) for name in stage.layers])


class BlockCalibration:
    def __init__(
        self, block: Block, survey: Survey, batches: list[Batch], outcome: Outcome
    ) -> None:
        self.block, self.survey, self.batches = block, survey, batches
        self.mode, self.outcome = outcome.mode, outcome
        self._row_factors: dict[str, Tensor] = {}  # what smoothing divided each layer's rows by

    def run(self, calls: list[Call], float_calls: list[Call], is_last: bool) -> None:
        """Replaces each call's hidden state with the block's output, unless nothing follows."""
        block, device = self.block, calls[0].hidden.device
        module, float_module = block.copy(device), block.copy(device)
        self._smooth(module, float_module)
        dense = [m for m in map(module.get_submodule, block.layers) if not is_experts(m)]
        tokens = sum(call.hidden.shape[:-1].numel() for call in calls)
        remembers = 4 * tokens * sum(len(matrix(m)) for m in dense) <= _REMEMBERED_BYTES
        self.ours = Stream(module, block.layers, calls, block.residual_shares, remembers)
        self.floats: Stream | Recording
        if remembers:
            read = [stage.layers[0] for stage in block.stages]
            fitted = [stage.layers[0] for stage in block.stages if self._fits_outputs(stage)]
            kept = {*fitted, *block.residual_shares}
            self.floats = Recording(float_module, read, float_calls, kept)
        else:
            self.floats = Stream(
                float_module, block.layers, float_calls, block.residual_shares, False
            )
        self.ours.unsettled.update(block.layers)
        try:
            for stage in block.stages:
                if is_experts(module.get_submodule(stage.layers[0])):
                    self._experts(stage.layers[0])
                else:
                    self._dense(stage)
            for stream in () if is_last else (self.ours, self.floats):
                for index, call in enumerate(stream.calls):
                    stream.calls[index] = call.given(stream.finish(index))
        finally:
            self.ours.close()
            self.floats.close()

    def _smooth(self, module: Module, float_module: Module) -> None:
        block, survey, plans = self.block, self.survey, []
        for link in block.links:
            if (inputs := survey.input_powers.get(link.stage)) is not None:
                squares = _stacked(module, link.stage).square()
                rows = survey.gradient_powers.get(link.stage)
                weights = squares.sum(0) if rows is None else rows / rows.mean() @ squares
                plans.append((link, link.factors(module, inputs, weights, _strength(self.mode))))
        for link, factors in plans:
            link.apply(module, factors)
            link.apply(float_module, factors)
            self._row_factors[link.source] = factors
        for link, _ in plans:
            for key in ("weight", "bias") if link.is_norm else ("bias",):
                original = getattr(block.module.get_submodule(link.source), key, None)
                if isinstance(original, Tensor):
                    # The refit then sees, and makes up for, the rounding to the model's own type.
                    smoothed = getattr(module.get_submodule(link.source), key)
                    stored = smoothed.detach().to(original, copy=True)
                    self.outcome.parameters[dotted(block.name, link.source, key)] = stored
                    smoothed.copy_(stored)
        smoothed_layers = {name for link, _ in plans for name in link.stage.layers}
        for name in block.layers:
            if name not in smoothed_layers:
                self.outcome.note(UNSMOOTHED, dotted(block.name, name))

    def _residual_gap(self, index: int, layer: str, ours: Visit, floats: Visit) -> Tensor:
        """What the layer would have to add to its output, to bring the residual stream back."""
        hidden, shares = self.floats.calls[index].hidden, self.block.residual_shares
        gap = hidden - self.ours.calls[index].hidden
        for name, share in shares.items():
            if name != layer and (key := (name, 0)) in ours.outputs and key in floats.outputs:
                gap += share * (floats.outputs[key] - ours.outputs[key]).view(gap.shape)
        # Where the stream is huge, so is the gap, and the next norm makes little of it.
        rows = self.batches[index].rows
        return rows(gap) * temper(rows(hidden)) / shares[layer]

    def _fits_outputs(self, stage: Stage) -> bool:
        """Otherwise the float inputs stand for them, which is cheaper where they are narrower."""
        name = stage.layers[0]
        layer = self.block.module.get_submodule(name)
        if len(stage.layers) > 1 or not stage.sees_all_tokens or is_experts(layer):
            return False
        n, k = matrix(layer).shape
        return n < k or name in self.block.residual_shares

    def _gather(self, stage: Stage) -> Moments:
        name, mode = stage.layers[0], self.mode
        weight = mode.rotated(_stacked(self.ours.block, stage))
        bias = getattr(self.ours.block.get_submodule(name), "bias", None)
        moments = Moments(weight, self._fits_outputs(stage))
        for index, batch in enumerate(self.batches):
            if not (ours := self.ours.visit(index, name)).inputs:
                continue
            x, wanted = batch.rows(ours.inputs[0]), None
            if stage.sees_all_tokens and len(x):
                floats = self.floats.visit(index, name, moments.fits_outputs)
                if not floats.inputs or floats.inputs[0].shape != ours.inputs[0].shape:
                    pass  # a router has sent the two streams different ways
                elif not moments.fits_outputs:
                    wanted = mode.rotated(batch.rows(floats.inputs[0]))
                else:
                    output = floats.outputs[name, 0]
                    wanted = batch.rows(output if bias is None else output - bias)
                    if name in self.block.residual_shares:
                        wanted = wanted + self._residual_gap(index, name, ours, floats)
            moments.add(2 * index // len(self.batches), mode.operand(x), wanted)
        return moments

    def _gradients(self, stage: Stage, like: Tensor) -> Tensor | None:
        if (moments := self.survey.gradient_moments.pop(stage, None)) is None:
            return None
        sizes = [len(matrix(self.ours.block.get_submodule(name))) for name in stage.layers]
        parts = zip(stage.layers, sizes, strict=True)
        factors = torch.cat([self._row_factors.get(name, like.new_ones(n)) for name, n in parts])
        return moments.to(like) * factors * factors[:, None]

    def _dense(self, stage: Stage) -> None:
        moments, start = self._gather(stage), 0
        first = dotted(self.block.name, stage.layers[0])
        (result,) = fit(first, [moments], self._gradients(stage, moments.weight))
        for name in stage.layers:
            layer, full_name = self.ours.block.get_submodule(name), dotted(self.block.name, name)
            rows = slice(start, start := start + len(matrix(layer)))
            values, bias = result.values[rows], getattr(layer, "bias", None)
            self.ours.settle(name, partial(dense_product, values, bias, self.mode))
            self.outcome.weights[full_name] = (self.mode.encoded(values),)
            self.outcome.errors[full_name] = relative_error(result.energies(rows))
            self.outcome.note(result.note, full_name)

    def _experts(self, name: str) -> None:
        original = Mixture(self.ours.block.get_submodule(name))
        nothing = original.down.new_empty(0, original.down.shape[1])
        gathered = []
        for index, batch in enumerate(self.batches):
            if inputs := self.ours.visit(index, name).inputs:
                float_x = (self.floats.visit(index, name).inputs or inputs)[0]
                float_x = float_x if float_x.shape == inputs[0].shape else inputs[0]
                gathered.append([batch.rows(tensor) for tensor in (*inputs, float_x)])
        columns = [torch.cat(each) for each in zip(*gathered, strict=True)] or [nothing] * 4
        del gathered
        full_name = dotted(self.block.name, name)
        self.ours.settle(name, calibrate_experts(full_name, original, columns, self.outcome))
