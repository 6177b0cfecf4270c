"""Calibrates a model, a block at a time, without changing it."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch.nn import Module

from mxfp4._calibration.batches import Batch, read_batches
from mxfp4._calibration.block import BlockCalibration
from mxfp4._calibration.fitting import UNREACHED
from mxfp4._calibration.grid import Mode
from mxfp4._calibration.result import Outcome
from mxfp4._calibration.shell import Block, Shell, dotted
from mxfp4._calibration.survey import Sample, Survey, survey_gradients, survey_inputs
from mxfp4._core.progress import Show, showing_progress

FEWEST_TOKENS = 64
# The survey takes one batch in this many, as far as that keeps its tokens within these bounds.
_SURVEY_STEP, _FEWEST_SURVEYED, _MOST_SURVEYED = 5, 2048, 16384
# The work for each block, in the units that progress is counted in.
_SURVEY_WORK, _BLOCK_WORK = 1, 10


def _device(model: Module) -> torch.device:
    devices = [tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())]
    if any(device.type == "meta" for device in devices):
        raise ValueError(
            "a model with weights on the meta device cannot be calibrated; load it on the CPU, "
            "from where each block is brought to the GPU in turn"
        )
    default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next((device for device in devices if device.type != "cpu"), default)


def _check_weights(model: Module, layers: Sequence[str]) -> None:
    for name in layers:
        if not all(p.isfinite().all() for p in model.get_submodule(name).parameters()):
            raise ValueError(f"{name} holds NaN or infinity")


class _Calibration:
    def __init__(self, shell: Shell, batches: list[Batch], mode: Mode, show: Show) -> None:
        self.shell, self.batches, self.show = shell, batches, show
        self.outcome, self._done = Outcome(mode), 0
        try:
            chains = shell.study(batches[0].shortened())
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(
                f"a float32 copy of the model cannot run the first calibration batch: {error}"
            ) from error
        self.chains = [chain for chain in chains if any(block.layers for block in chain)]
        self._total = sum(map(len, self.chains)) * (2 * _SURVEY_WORK + _BLOCK_WORK)

    def _advance(self, work: int, text: str) -> None:
        self._done += work
        self.show(self._done / self._total, text)

    def _survey(self, chain: list[Block], reached: Sample) -> list[Survey]:
        tokens = sum(batch.tokens for batch, _ in reached)
        step = min(_SURVEY_STEP, tokens // _FEWEST_SURVEYED)
        sample = reached[:: max(1, step, tokens // _MOST_SURVEYED)]

        def advance(block: Block) -> None:
            self._advance(_SURVEY_WORK, f"surveyed {block.name}")

        goal = self._done + 2 * _SURVEY_WORK * len(chain)
        surveys, states = survey_inputs(self.shell, chain, sample, advance)
        # The way back from the output must not lead through other blocks, all held at once.
        later = itertools.chain(*self.chains[self.chains.index(chain) + 1 :])
        reason = None
        if any(len(block.layers) > 1 for block in later):
            reason = "later blocks do not follow on from them"
        else:
            try:
                survey_gradients(self.shell, chain, sample, surveys, states, advance)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                reason = f"the backward pass failed: {str(error).splitlines()[0]}"
        for block, survey in zip(chain, surveys, strict=True) if reason else ():
            survey.gradient_powers, survey.gradient_moments = {}, {}
            self.outcome.note(f"rounded without gradients, since {reason}", block.name)
        self._done = goal
        return surveys

    def calibrate_chain(self, chain: list[Block]) -> None:
        found = ((batch, self.shell.arguments(batch, chain)) for batch in self.batches)
        reached = [(batch, calls) for batch, calls in found if calls]
        if not reached:
            return
        surveys, batches = self._survey(chain, reached), [batch for batch, _ in reached]
        ours = floats = [calls[0] for _, calls in reached]
        for index, block in enumerate(chain):
            ours, floats = (
                [
                    calls[index].given(before.hidden)
                    for (_, calls), before in zip(reached, stream, strict=True)
                ]
                for stream in (ours, floats)
            )
            work = BlockCalibration(block, surveys[index], batches, self.outcome)
            work.run(ours, floats, is_last=block is chain[-1])
            del work
            names = [dotted(block.name, name) for name in block.layers]
            for name in names:  # they wait beside the float weights, off the device
                home = next(block.module.parameters()).device
                self.outcome.weights[name] = tuple(w.to(home) for w in self.outcome.weights[name])
            worst = max((self.outcome.errors[name] for name in names), default=0)
            self._advance(_BLOCK_WORK, f"{block.name}: error up to {worst:.1%}")


def calibrate(
    model: Module, layers: Sequence[str], calibration: Iterable[Any], mode: Mode
) -> Outcome:
    """Chooses a weight for each of `layers`."""
    device = _device(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        batches = list(read_batches(calibration, model, device))
        if (tokens := sum(batch.unpadded_tokens for batch in batches)) < FEWEST_TOKENS:
            raise ValueError(
                f"calibration has {tokens} tokens; it needs at least {FEWEST_TOKENS}, and does "
                "best with tens of thousands"
            )
        _check_weights(model, layers)
        shell = Shell(model, layers, device)
        with closing(shell), showing_progress("Calibrating", log_lines=50) as show:
            work = _Calibration(shell, batches, mode, show)
            for chain in work.chains:
                work.calibrate_chain(chain)
    work.outcome.tokens = tokens
    for name in layers:
        if name not in work.outcome.weights:
            work.outcome.note(UNREACHED, name)
            work.outcome.round_to_nearest(model, name)
    return work.outcome
