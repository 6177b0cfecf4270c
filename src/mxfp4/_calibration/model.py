"""Calibrates a model, a block at a time, without changing it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from mxfp4._calibration.batches import Batch, read_batches
from mxfp4._calibration.block import BlockCalibration, Example
from mxfp4._calibration.fitting import UNREACHED
from mxfp4._calibration.gradients import Survey, survey_blocks
from mxfp4._calibration.grid import Mode
from mxfp4._calibration.loss import loss
from mxfp4._calibration.pipeline import Block, ForwardPass, Pipeline, dotted
from mxfp4._calibration.result import Outcome
from mxfp4._core.progress import Show, showing_progress

FEWEST_TOKENS = 64
NO_GRADIENTS = "rounded without gradients, since the backward pass failed"
NO_GAIN = "rounded to nearest, which gave the model's outputs less error"
# Gradients come from one batch in this many, as far as that keeps their tokens within these bounds.
_SURVEY_STEP, _FEWEST_SURVEYED, _MOST_SURVEYED = 5, 2048, 16384
_CHECKED_TOKENS = 1024
# The share of the work that each way through the model for gradients takes, and that fitting takes.
_SURVEY_WORK, _FITTING_WORK = 0.08, 0.8


def _device(model: Module) -> torch.device:
    devices = [tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())]
    if any(device.type == "meta" for device in devices):
        raise ValueError(
            "a model with weights on the meta device cannot be calibrated; load it on the CPU, "
            "from where each block is brought to the GPU in turn"
        )
    default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next((device for device in devices if device.type != "cpu"), default)


class _Calibration:
    def __init__(
        self, model: Module, layers: Sequence[str], batches: list[Batch], mode: Mode, show: Show
    ) -> None:
        self.model, self.layers, self.batches = model, layers, batches
        self.device, self.show, self._done = _device(model), show, 0.0
        self.pipeline = Pipeline(model, layers, self.device)
        self.outcome = Outcome(mode, tokens=sum(batch.tokens for batch in batches))
        self.surveys: defaultdict[Block, Survey] = defaultdict(Survey)

    def _advance(self, work: float, block: Block, text: str) -> None:
        self._done += work * len(block.layers) / len(self.layers)
        self.show(min(self._done, 0.99), text)  # a block may run more than once

    def survey(self) -> None:
        tokens = self.outcome.tokens
        step = max(1, min(_SURVEY_STEP, tokens // _FEWEST_SURVEYED), tokens // _MOST_SURVEYED)

        def advance(block: Block) -> None:
            self._advance(_SURVEY_WORK, block, f"gradients of {block.name}")

        try:
            survey_blocks(self.pipeline, self.batches[::step], self.surveys, advance)
        except torch.OutOfMemoryError:
            raise
        # If a batch is at fault, and not autograd, fitting will raise that again.
        except (RuntimeError, ValueError) as error:
            reason = str(error.__cause__ or error).partition("\n")[0]
            self.outcome.note(f"{NO_GRADIENTS} ({reason})", type(self.model).__name__)

    def _is_complete(self) -> bool:
        return len(self.outcome.weights) == len(self.layers)

    def _fit_block(self, block: Block, ours: list[ForwardPass], floats: list[ForwardPass]) -> None:
        """Resumes the passes of both streams, unless no layer is left to fit."""
        survey, partners = self.surveys.pop(block, Survey()), {each.batch: each for each in floats}
        examples, pairs = [], []
        for each in ours:
            partner = partners.get(each.batch)
            if partner and partner.call.hidden.shape != each.call.hidden.shape:
                partner = None  # a router has sent the two streams different ways
            float_call = partners.pop(each.batch).call if partner else each.call.copy()
            examples.append(Example(each.batch, each.call, float_call))
            pairs.append((each, partner))
        for batch, call in survey.repeats:
            calls = (call.copy(lambda t: t.to(self.device, copy=True)) for _ in range(2))
            examples.append(Example(batch, *calls))
        work = BlockCalibration(block, examples, survey, self.outcome, self.device)
        work.run()
        if self._is_complete():
            return
        for (each, partner), example in zip(pairs, examples, strict=False):
            if partner:
                partner.resume(work.float_result(example))
            each.resume(work.result(example))
        for each in partners.values():
            each.resume(work.floats.run(each.call).result)

    def fit(self) -> None:
        outcome, count = self.outcome, len(self.batches)
        with self.pipeline.passes(2 * self.batches) as passes:
            is_ours = set(passes[:count]).__contains__
            for block, waiting in self.pipeline.steps(passes):
                floats = [each for each in waiting if not is_ours(each)]
                self._fit_block(block, list(filter(is_ours, waiting)), floats)
                names = [dotted(block.name, name) for name in block.layers]
                for name in names:
                    outcome.send_home(self.model, name)
                worst = max((outcome.errors.get(name, 0) for name in names), default=0)
                self._advance(_FITTING_WORK, block, f"{block.name}: error up to {worst:.1%}")
                if self._is_complete():
                    break
        for name in self.layers:
            if name not in outcome.weights:
                outcome.note(UNREACHED, name)
                outcome.round_to_nearest(self.model, name)

    def _calibrated_copy(self, block: Block) -> Module:
        module = block.copy(self.device)
        for name in block.layers:
            layer = module.get_submodule(name)
            layer.forward = self.outcome.product(dotted(block.name, name), layer)
        return module

    def _nearest_copy(self, block: Block) -> Module:
        module, nearest = block.copy(self.device), Outcome(self.outcome.mode)
        for name in block.layers:
            nearest.round_to_nearest(module, name)
            layer = module.get_submodule(name)
            layer.forward = nearest.product(name, layer)
        return module

    def best(self) -> Outcome:
        """Layers are fitted one by one, so this checks the whole against rounding to nearest."""
        outcome = self.outcome
        sample = self.batches[:: max(1, outcome.tokens // _CHECKED_TOKENS)]
        expected = self.pipeline.outputs(sample, lambda block: block.copy(self.device))
        calibrated, nearest = (
            sum(map(loss, sample, self.pipeline.outputs(sample, copy_block), expected))
            for copy_block in (self._calibrated_copy, self._nearest_copy)
        )
        if nearest < calibrated or (math.isnan(calibrated) and not math.isnan(nearest)):
            outcome = Outcome(outcome.mode, tokens=outcome.tokens)
            outcome.note(NO_GAIN, type(self.model).__name__)
            for name in self.layers:
                outcome.round_to_nearest(self.model, name)
        self.show(1, "compared with rounding to nearest")
        return outcome


def calibrate(
    model: Module, layers: Sequence[str], calibration: Iterable[Any], mode: Mode
) -> Outcome:
    """Chooses a weight for each of `layers`."""
    device = _device(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        batches = read_batches(calibration, model, device)
        if (tokens := sum(batch.tokens for batch in batches)) < FEWEST_TOKENS:
            raise ValueError(
                f"calibration has {tokens} tokens; it needs at least {FEWEST_TOKENS}, and does "
                "best with tens of thousands"
            )
        for name in layers:
            if not all(p.isfinite().all() for p in model.get_submodule(name).parameters()):
                raise ValueError(f"{name} holds NaN or infinity")
        # A compiled model would be compiled again for each copy of each block.
        eager = torch.compiler.set_stance("force_eager")
        with eager, showing_progress("Calibrating", log_lines=50) as show:
            work = _Calibration(model, layers, batches, mode, show)
            work.survey()
            work.fit()
            return work.best()
