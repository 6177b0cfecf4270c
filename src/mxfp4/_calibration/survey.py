"""Measures, on a sample of the batches, what each stage reads and how much its output matters."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel

from mxfp4._calibration.batches import Batch, Call, first_tensor
from mxfp4._calibration.layers import matrix, watching
from mxfp4._calibration.moments import temper
from mxfp4._calibration.shell import Block, Shell
from mxfp4._calibration.structure import Stage
from mxfp4._layers.replacement import is_experts

# A stage that widens its input has nearly independent outputs, so only their sizes are kept.
_WIDEST_RATIO, _MOST_OUTPUTS = 2, 8192
_NEGLIGIBLE = 1e-12  # smaller probabilities lead to subnormal numbers, which slow a CPU


@dataclass
class Survey:
    """Sums over the sample, for one block's dense stages."""

    input_powers: dict[Stage, Tensor] = field(default_factory=dict)  # [K]
    gradient_powers: dict[Stage, Tensor] = field(default_factory=dict)  # [N]
    gradient_moments: dict[Stage, Tensor] = field(default_factory=dict)  # [N, N], on the CPU


def _dense_stages(block: Block) -> dict[str, Stage]:
    first = {stage.layers[0]: stage for stage in block.stages}
    return {n: s for n, s in first.items() if not is_experts(block.module.get_submodule(n))}


def _tempered(batch: Batch, tensor: Tensor) -> Tensor:
    rows = batch.rows(tensor)
    return rows * temper(rows) if len(rows) else rows


def _forward(block: Block, module: Module, batch: Batch, call: Call, survey: Survey) -> Tensor:
    stages = _dense_stages(block)

    def see(name: str, inputs: tuple[Any, ...], _: object) -> None:
        powers = _tempered(batch, inputs[0]).square().sum(0)
        survey.input_powers[stages[name]] = powers + survey.input_powers.get(stages[name], 0)

    with watching(module, stages, see):
        return call.hidden_after(module)


def _output_gradient(
    batch: Batch, output: Any, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The model's output, and a random gradient there whose second moments are the loss's Hessian.

    For logits the loss is the KL divergence. For anything else it is the squared error.
    """
    has_logits = isinstance(output, Mapping) and isinstance(output.get("logits"), Tensor)
    y = output["logits"] if has_logits else first_tensor(output)
    if y is None or y.ndim < 2 or not y.requires_grad:
        raise RuntimeError("the model's first output is no differentiable matrix")
    rows = y.detach().flatten(0, -2)
    if has_logits and y.shape[-1] > 1:
        gradient = rows.softmax(-1)
        gradient.masked_fill_(gradient < _NEGLIGIBLE, 0)
        draws = torch.rand(len(rows), 1, generator=generator, device="cpu").to(y)
        labels = torch.searchsorted(gradient.cumsum(-1), draws).clamp(max=y.shape[-1] - 1)
        gradient.scatter_(1, labels, gradient.gather(1, labels) - 1)
    else:
        gradient = torch.randn(rows.shape, generator=generator, device="cpu").to(y)
    if (kept := batch.unpadded(len(rows))) is not None:
        gradient *= kept[:, None]
    return y, gradient.view(y.shape)


def _backward(
    block: Block, module: Module, batch: Batch, call: Call, gradient: Tensor, survey: Survey
) -> Tensor:
    """Returns the gradient at the block's input."""
    stages, hidden = _dense_stages(block).values(), call.hidden.detach().requires_grad_()
    outputs: dict[str, Tensor] = {}

    def see(name: str, _: object, output: Tensor) -> None:
        if output.requires_grad:
            outputs.setdefault(name, output)

    with torch.enable_grad(), watching(module, [n for s in stages for n in s.layers], see):
        y = call.given(hidden).hidden_after(module)
    wanted = hidden, *outputs.values()
    result, *others = torch.autograd.grad(y, wanted, gradient, materialize_grads=True)
    gradients = dict(zip(outputs, others, strict=True))
    for stage in stages:
        if all(name in gradients for name in stage.layers):
            rows = _tempered(batch, torch.cat([gradients[name] for name in stage.layers], -1))
            powers = rows.square().sum(0)
            survey.gradient_powers[stage] = powers + survey.gradient_powers.get(stage, 0)
            k = matrix(module.get_submodule(stage.layers[0])).shape[1]
            if len(powers) <= min(_WIDEST_RATIO * k, _MOST_OUTPUTS):
                total = survey.gradient_moments.get(stage, 0)
                survey.gradient_moments[stage] = rows.T @ rows + total
    return result


Sample = Sequence[tuple[Batch, list[Call]]]


def survey_inputs(
    shell: Shell, chain: list[Block], sample: Sample, advance: Callable[[Block], None]
) -> tuple[list[Survey], list[list[Tensor]]]:
    """Also returns the hidden states on the CPU, before each block and after the last."""
    surveys, states = [], [[calls[0].hidden.cpu() for _, calls in sample]]
    for index, block in enumerate(chain):
        module, survey = block.copy(shell.device), Survey()
        outputs = (
            _forward(block, module, batch, calls[index].given(hidden.to(shell.device)), survey)
            for (batch, calls), hidden in zip(sample, states[-1], strict=True)
        )
        states.append([output.cpu() for output in outputs])
        surveys.append(survey)
        advance(block)
    return surveys, states


def survey_gradients(
    shell: Shell,
    chain: list[Block],
    sample: Sample,
    surveys: list[Survey],
    states: list[list[Tensor]],
    advance: Callable[[Block], None],
) -> None:
    """Goes back through the chain from the model's output, a block at a time."""
    device, generator = shell.device, torch.Generator().manual_seed(0)
    gradients: list[Tensor] = []
    for (batch, _), hidden in zip(sample, states[-1], strict=True):
        with torch.enable_grad():
            hidden = hidden.to(device).detach().requires_grad_()
            y, seed = _output_gradient(batch, shell.finish(batch, chain, hidden.clone()), generator)
        gradients += torch.autograd.grad(y, hidden, seed)
    # On a GPU, the fused attention kernels sum their gradients in no fixed order.
    with nullcontext() if device.type == "cpu" else sdpa_kernel(SDPBackend.MATH):
        for index in reversed(range(len(chain))):
            block, survey = chain[index], surveys[index]
            module = block.copy(device)
            for i, (batch, calls) in enumerate(sample):
                call = calls[index].given(states[index][i].to(device))
                gradients[i] = _backward(block, module, batch, call, gradients[i], survey)
            for stage, powers in list(survey.gradient_powers.items()):
                moments = survey.gradient_moments.pop(stage, None)
                if not 0 < powers.sum() < torch.inf:
                    del survey.gradient_powers[stage]
                elif moments is not None:  # all the blocks' are held at once
                    survey.gradient_moments[stage] = (moments / powers.mean()).bfloat16().cpu()
            advance(block)
