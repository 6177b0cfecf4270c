"""Compares a back end with the reference before trusting it, where the tests have never run it."""

import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from mxfp4._backends import backward_trials, conversion_trials, trials
from mxfp4._backends.base import Backend, first_accepted
from mxfp4._backends.call import Call, Run
from mxfp4._backends.enumerators import gate_kind
from mxfp4._backends.gemm import Gemm
from mxfp4._core.errors import BuildError, PostponedError, RejectedBuildError
from mxfp4._core.format import Activations, Rule
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._runtime.program import Kernel


class Subject(NamedTuple):
    """What one verdict is on. The quantiser shares its code with dense W4A4, and its verdict."""

    device: torch.device
    mode: Activations = "mxfp4"
    has_picks: bool = False
    is_fused: bool = False  # of a dense product
    # "quantize" is for the quantiser's other forms: those that rotate or transpose.
    task: Literal["forward", "backward", "quantize", "dequantize"] = "forward"
    gate: str = "swiglu"  # its kind

    @classmethod
    def of(cls, call: Call) -> "Subject":
        is_fused = call.first.is_fused and not call.has_picks
        task, gate = call.first.direction, gate_kind(call.first.epilogue.glu)
        return cls(call.device, call.first.x.format, call.has_picks, is_fused, task, gate)


class CheckedBackend(Backend):
    """A back end that is checked once for each `Subject`, when it is first used for that."""

    def __init__(self) -> None:
        self._objections: dict[Subject, str | None] = {}
        self._lock = threading.Lock()

    def is_proven(self, device: torch.device) -> bool:
        """Whether these very kernels have passed the tests on such hardware, with this compiler."""
        return False

    @abstractmethod
    def prepare_unchecked(self, call: Call, plan: Any) -> Run: ...

    @abstractmethod
    def quantize_unchecked(
        self, x: Tensor, rule: Rule, rotates: bool = False
    ) -> MXFP4Tensor | None: ...

    def dequantize_unchecked(self, x: MXFP4Tensor, dtype: torch.dtype) -> Tensor | None:
        """None leaves the tensor to the next back end."""
        return None

    @abstractmethod
    def quantize_kernels(self, device: torch.device) -> tuple[Kernel, ...]: ...

    @abstractmethod
    def trials(self, device: torch.device, mode: Activations) -> Iterator[tuple[str, Gemm, Any]]:
        """Small dense products, with names and plans, that run each of the mode's kernels.

        Each has bf16 or fp32 activations, no bias, and at least two tokens, features and blocks.
        """

    def backward_trials(
        self, device: torch.device, has_picks: bool
    ) -> Iterator[tuple[Call, Iterable[Any]]]:
        """Small backward calls, with plans of which the first that builds is run.

        A back end adds to these if their default plans miss one of its kernels.
        """
        for call in backward_trials.small_calls(device, self.layout, has_picks):
            if plans := list(self.plans(call)):
                yield call, plans

    @abstractmethod
    def environment(self, device: torch.device) -> str:
        """The hardware and the compiler, for a bug report."""

    def prepare(self, call: Call, plan: Any) -> Run:
        self._check(Subject.of(call))
        return self.prepare_unchecked(call, plan)

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor | None:
        self._check(Subject(x.device))
        if x.stride(-1) != 1:
            self._check(Subject(x.device, task="quantize"))
        return self.quantize_unchecked(x, rule)

    def quantize_rotated(self, x: Tensor, rule: Rule) -> MXFP4Tensor | None:
        self._check(Subject(x.device))
        self._check(Subject(x.device, task="quantize"))
        return self.quantize_unchecked(x, rule, rotates=True)

    def dequantize(self, x: MXFP4Tensor, dtype: torch.dtype) -> Tensor | None:
        self._check(Subject(x.device, task="dequantize"))
        return self.dequantize_unchecked(x, dtype)

    def first_use_kernels(self, call: Call) -> tuple[Kernel, ...]:
        if self.is_proven(call.device):
            return ()
        subject = Subject.of(call)
        kernels = self.quantize_kernels(call.device) if subject == Subject(call.device) else ()
        for _, trial, plans in self._trials(subject):
            kernels += self.kernels(trial, next(iter(plans)))
        return kernels

    def _check(self, subject: Subject) -> None:
        if subject not in self._objections:
            with self._lock:
                if subject not in self._objections:
                    self._objections[subject] = self._objection(subject)
        if objection := self._objections[subject]:
            raise BuildError(objection)

    def _objection(self, subject: Subject) -> str | None:
        """Why the back end cannot be used for this, if it cannot."""
        device = subject.device
        if self.is_proven(device):
            return None
        if is_capturing(device):  # the check would synchronise
            raise PostponedError(
                "it cannot be checked during graph capture; make one call before capturing"
            )
        try:
            fault = next(self.faults(subject), None)
        except BuildError as error:
            return str(error)
        except torch.OutOfMemoryError:
            raise  # no verdict, so the next call checks again
        except RuntimeError as error:
            fault = f"a launch failed: {error}"
        return fault and (
            f"on its first use, {fault}. Please report this message and the output of "
            f"`mxfp4 info` as a bug ({self.environment(device)}; torch {torch.__version__})"
        )

    def _trials(self, subject: Subject) -> Iterator[tuple[str, Call, Iterable[Any]]]:
        device, mode, has_picks, is_fused, task, gate = subject
        if task == "backward":
            for call, choices in self.backward_trials(device, has_picks):
                sizes = f"{call.first.m}x{call.first.n}x{call.first.k}"
                yield f"its backward pass{' of experts' * has_picks} at {sizes}", call, choices
            return
        if has_picks:
            for call in trials.small_experts(device, self.layout, mode, gate):
                yield f"its experts on {call.tokens} tokens", call, self.plans(call)
            return
        for name, gemm, plan in self.trials(device, mode):
            if is_fused:
                name, gemm = (
                    f"{name}, with a norm, a gate and a residual,",
                    trials.with_every_step(gemm, gate),
                )
            yield f"{name} at {gemm.m}x{gemm.n}x{gemm.k}", Call(gemm), [plan]
        chain = trials.small_chain(device, self.layout, mode, gate)
        if is_fused and (plans := list(self.plans(chain))):
            yield "a gate that feeds the next product", chain, plans

    def faults(self, subject: Subject) -> Iterator[str]:
        generator = torch.Generator("cpu").manual_seed(0)  # the caller's random numbers stay as is
        if subject.task == "dequantize":
            dequantize = self.dequantize_unchecked
            yield from conversion_trials.dequantizer_faults(dequantize, subject.device, generator)
            return
        if subject.task == "quantize":
            quantize = self.quantize_unchecked
            yield from conversion_trials.quantizer_faults(quantize, subject.device, generator)
            return
        if subject == Subject(subject.device):
            yield from trials.quantizer_faults(self.quantize_unchecked, subject.device, generator)
        for name, call, plans in self._trials(subject):
            try:
                run = first_accepted(plans, partial(self.prepare_unchecked, call))
            except RejectedBuildError:
                continue  # no call will run such code either
            assert run
            if call.first.is_backward:
                yield from (
                    f"{name} {d}" for d in backward_trials.differences(run, call, generator)
                )
                continue
            for operands in trials.hard_operands(call, generator):
                result = trials.result_of(run, call, operands)
                if difference := trials.difference(call, result, trials.expected(call, operands)):
                    yield f"{name} in mode {subject.mode!r} {difference}"


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
