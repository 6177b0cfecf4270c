"""Compares a back end with the reference before trusting it, where the tests have never run it."""

import itertools
import threading
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.base import Backend, Multiply, first_accepted
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.moe import Mix, Moe
from mxfp4._backends.moe_trials import moe_faults
from mxfp4._backends.reference import Reference
from mxfp4._core.accuracy import TOLERANCES, excess_error
from mxfp4._core.errors import BuildError, PostponedError, RejectedBuildError
from mxfp4._core.format import BLOCK, FLOAT_DTYPES, NAN_SCALE, Rule
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight

_CPU = torch.device("cpu")
_REFERENCE = Reference()
_SCALE_SPREADS = (100, 1)  # exponents
_TIES = (0.25, -0.75, 1.25, -1.75, 2.5, -3.5, 5.0, 6.5, -0.0, -0.01)


class CheckedBackend(Backend):
    """A back end that is checked once for each device, when it is first used there.

    The check synchronises, so it waits while a graph is being captured, and `stand_in` does the
    work until then.
    """

    def __init__(self, stand_in: Backend) -> None:
        self.stand_in = stand_in
        # By device, or for experts by device and mode.
        self._objections: dict[object, str | None] = {}
        self._lock = threading.Lock()

    def is_proven(self, chip: Any) -> bool:
        """Whether the tests have passed on such hardware with this compiler, which waives it."""
        return False

    def experts_are_proven(self, chip: Any) -> bool:
        """The same, for the check of its kernels for experts."""
        return False

    @abstractmethod
    def chip(self, device: torch.device) -> Any:
        """What plans depend on, such as the number of SMs."""

    @abstractmethod
    def prepare_unchecked(self, gemm: Gemm, plan: Any) -> Multiply:
        """`prepare_plan`, once the back end is trusted."""

    @abstractmethod
    def quantize_unchecked(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        """`quantize`, once the back end is trusted."""

    @abstractmethod
    def trials(self, device: torch.device, chip: Any) -> Iterator[tuple[str, Gemm, Any]]:
        """Small products of bf16 activations, with names and plans, that run every kernel.

        Each needs two tokens, two features and two blocks at least, and has no bias.
        """

    @abstractmethod
    def environment(self, device: torch.device) -> str:
        """The hardware and the compiler, for a bug report."""

    def prepare(self, gemm: Gemm) -> Multiply:
        multiply = first_accepted(self.plans(gemm), partial(self.prepare_plan, gemm))
        if multiply is None:
            raise BuildError("the code of every plan was rejected")
        return multiply

    def prepare_plan(self, gemm: Gemm, plan: Any) -> Multiply:
        if self._check(gemm.device):
            return self.prepare_unchecked(gemm, plan)
        return self._decided_later(gemm, plan)

    def prepare_moe_unchecked(self, moe: Moe) -> Mix:
        """`prepare_moe`, once the back end is trusted with experts."""
        raise NotImplementedError

    def prepare_moe(self, moe: Moe) -> Mix:
        device, mode = moe.first.device, moe.first.x.format
        if self.experts_are_proven(self.chip(device)):
            return self.prepare_moe_unchecked(moe)
        if (device, mode) not in self._objections and _is_capturing(device):
            raise PostponedError("its experts must be called once before a graph is captured")
        faults = moe_faults(self.prepare_moe_unchecked, self.layout, device, mode)
        self._insist((device, mode), device, faults)
        return self.prepare_moe_unchecked(moe)

    def quantize(self, x: Tensor, rule: Rule) -> MXFP4Tensor:
        if self._check(x.device):
            return self.quantize_unchecked(x, rule)
        return self.stand_in.quantize(x, rule)

    def _check(self, device: torch.device) -> bool:
        """True if the back end is trusted, and False if the check has to wait. Raises otherwise."""
        if device not in self._objections and self.is_proven(self.chip(device)):
            self._objections[device] = None
        if device not in self._objections and _is_capturing(device):
            warnings.warn(
                f"mxfp4 cannot check its {self.name!r} back end during graph capture, so this "
                f"graph gets the slower {self.stand_in.name!r}; make one call before capturing",
                RuntimeWarning,
                stacklevel=2,
            )
            return False
        self._insist(device, device, self._find_faults(device))
        return True

    def _insist(self, subject: object, device: torch.device, faults: Iterator[str]) -> None:
        """Raises if there is a fault. `faults` is run only the first time for each subject."""
        if subject not in self._objections:
            with self._lock:
                if subject not in self._objections:
                    self._objections[subject] = self._objection(device, faults)
        if objection := self._objections[subject]:
            raise BuildError(objection)

    def _objection(self, device: torch.device, faults: Iterator[str]) -> str | None:
        """Why the back end cannot be used on this device, if it cannot."""
        try:
            fault = next(faults, None)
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

    def _decided_later(self, gemm: Gemm, plan: Any) -> Multiply:
        """Callers keep what `prepare` returns, and must not be left with the stand-in for good."""
        stand_in = self.stand_in.prepare(gemm)
        decided: Multiply | None = None

        def multiply(*operands: Any) -> None:
            nonlocal decided
            try:
                if not decided and self._check(gemm.device):
                    plans = itertools.chain([plan], self.plans(gemm))
                    decided = first_accepted(plans, partial(self.prepare_unchecked, gemm))
            except BuildError as error:
                decided = stand_in
                self.warn_unusable(self.stand_in, error, stacklevel=2)
            (decided or stand_in)(*operands)

        return multiply

    def _find_faults(self, device: torch.device) -> Iterator[str]:
        generator = torch.Generator(_CPU).manual_seed(0)  # the caller's random numbers stay as is
        for dtype in FLOAT_DTYPES:
            x = _hard_blocks(dtype, generator)
            actual = self.quantize_unchecked(x.to(device), "even").to(_CPU)
            expected = _REFERENCE.quantize(x, "even")
            wrong = (actual.codes != expected.codes).any(-1, True) | (
                actual.scales != expected.scales
            )
            if wrong.any():
                yield f"its quantiser got {int(wrong.sum())} of {len(x)} {dtype} blocks wrong"
        for name, gemm, plan in self.trials(device, self.chip(device)):
            try:
                multiply = self.prepare_unchecked(gemm, plan)
            except RejectedBuildError:
                continue  # no call will run such code either
            # Extreme scales send some kernels down a slow path, so mild ones are tried too.
            for spread in _SCALE_SPREADS:
                if difference := _try_product(gemm, multiply, spread, generator):
                    yield f"{name} at {gemm.m}x{gemm.n}x{gemm.k} {difference}"


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _normal(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=torch.float64, device=_CPU)


def _powers_of_two(first: int, last: int, count: int) -> Tensor:
    return 2.0 ** torch.linspace(first, last, count, dtype=torch.float64, device=_CPU).round()


def _hard_blocks(dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Blocks [256, 32] of ties and signed zeros, from the subnormals up, then NaN and infinity."""
    x = _normal(256, BLOCK, generator)
    x[:, : len(_TIES)] = x.new_tensor(_TIES)
    smallest, largest = (-26, 12) if dtype == torch.float16 else (-131, 124)
    x *= _powers_of_two(smallest, largest, len(x))[:, None]
    x[100, 7], x[101, 30], x[102] = torch.nan, -torch.inf, 0
    return x.to(dtype)


def _hard_operands(
    gemm: Gemm, spread: int, generator: torch.Generator
) -> tuple[Tensor, PackedWeight]:
    """Scales that cancel, a NaN on each side that meets only zeros, and NaN as padding."""
    m, n, k, layout = gemm.m, gemm.n, gemm.k, gemm.weight.layout
    factors = _powers_of_two(-spread, spread, k // BLOCK).repeat_interleave(BLOCK)
    x, w = _normal(m, k, generator), _normal(n, k, generator) / factors
    if gemm.x.format != "fp8":  # which lets a kernel keep or flush a token's tiniest values
        x *= factors
    x[1, 0] = w[1, BLOCK] = torch.nan
    x[0, BLOCK : 2 * BLOCK] = w[0, :BLOCK] = 0
    plain = _REFERENCE.quantize(w.float(), "even")
    codes, scales = layout.pack(plain.codes, plain.scales)
    _, is_scale = layout.pack(plain.codes, torch.ones_like(plain.scales))
    scales = scales.where(is_scale.bool(), NAN_SCALE)
    return x.bfloat16(), PackedWeight._wrap(codes, scales, (n, k), layout)


def _try_product(
    gemm: Gemm, multiply: Multiply, spread: int, generator: torch.Generator
) -> str | None:
    """How the product differs from the reference's, if it does."""
    x, weight = _hard_operands(gemm, spread, generator)
    expected = x.new_empty((gemm.m, gemm.n), dtype=torch.float64)
    _REFERENCE.prepare(replace(gemm, device=_CPU))(x, weight, None, expected)

    device = gemm.device
    codes, scales = weight._codes.to(device), weight._scales.to(device)
    out = torch.zeros(expected.shape, dtype=gemm.epilogue.out_dtype, device=device)
    multiply(
        x.to(device), PackedWeight._wrap(codes, scales, weight.shape, gemm.weight.layout), None, out
    )
    actual = out.to(_CPU)

    if misplaced := int((actual.isnan() != expected.isnan()).sum()):
        return f"disagreed with the reference on whether {misplaced} outputs are NaN"
    error = excess_error(actual.nan_to_num(), expected.nan_to_num())
    return None if error <= TOLERANCES[gemm.x.format] else f"had a relative error of {error:.1e}"
