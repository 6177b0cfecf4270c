"""Which of a model's layers to quantise, and why not the others."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from mxfp4._core.format import BLOCK, FLOAT_DTYPES

DEFAULT_SKIP = ("lm_head",)
_WEIGHT_READERS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


@dataclass(frozen=True)
class Report:
    """The names of the layers that were quantised, and the reason for each that was not."""

    quantized: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    _advice: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        total = len(self.quantized) + len(self.skipped)
        lines = [f"Quantised {len(self.quantized)} of {total} layers."]
        lines += (f"  left {name}: {reason}" for name, reason in self.skipped.items())
        return "\n".join([*lines, self._advice] if self._advice else lines)


def as_patterns(skip: str | Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be a name pattern or several, like ['lm_head'], not {skip!r}")
    return patterns


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern matches any run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def why_irreplaceable(model: torch.nn.Module, name: str) -> str | None:
    """Why an MXFP4 layer could not do what this module does, or None if it could."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if not isinstance(module, torch.nn.Linear):
        return f"it is a {type(module).__name__}, not a torch.nn.Linear"
    if type(module).forward is not torch.nn.Linear.forward:
        return f"{type(module).__name__} has a forward of its own"
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return "it has hooks, which would be lost"
    if isinstance(parent, _WEIGHT_READERS):
        return f"{type(parent).__name__} reads its weight directly"
    if torch.nn.parameter.is_lazy(module.weight):
        return "it is a lazy layer that has not run yet"
    if type(module.weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"its weight is a {type(module.weight).__name__}"
    if module.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {module.weight.dtype}"
    if module.weight.shape[1] % BLOCK:
        return f"its {module.weight.shape[1]} input features are not a multiple of {BLOCK}"
    return None


def _is_matrix_product(module: torch.nn.Module) -> bool:
    # GPT-2's layers and fused experts are no torch.nn.Linear, but a user expects to hear of them.
    kind = type(module).__name__
    fused_experts = kind.endswith("Experts") and bool(module._parameters)
    return isinstance(module, torch.nn.Linear) or kind == "Conv1D" or fused_experts


def _ties(model: torch.nn.Module) -> dict[str, str]:
    """For each parameter that has several names, one of its others."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    # transformers declares its ties at once, but makes them only after loading.
    declared = [
        [f"{prefix}.{name}".lstrip(".") for name in pair]
        for prefix, module in (model.named_modules() if _is_empty(model) else ())
        for pair in vars(module).get("all_tied_weights_keys", {}).items()
    ]
    return {
        name: next(other for other in group if other != name)
        for group in (*names.values(), *declared)
        if len(set(group)) > 1
        for name in group
    }


def _is_empty(model: torch.nn.Module) -> bool:
    return all(parameter.is_meta for parameter in model.parameters())


def select(model: torch.nn.Module, skip: str | Iterable[str]) -> Report:
    patterns, ties, report = as_patterns(skip), _ties(model), Report()
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if not _is_matrix_product(module):
            continue
        if tie := ties.get(f"{name}.weight"):
            report.skipped[name] = f"its weight is tied to {tie}"
        elif pattern := next((p for p in patterns if _matches(name, p)), None):
            report.skipped[name] = f"it matches the skip pattern {pattern!r}"
        elif reason := why_irreplaceable(model, name):
            report.skipped[name] = reason
        else:
            report.quantized.append(name)
    for pattern in patterns:
        if pattern not in DEFAULT_SKIP and not any(_matches(name, pattern) for name in modules):
            warnings.warn(f"the skip pattern {pattern!r} matches no module", stacklevel=3)
    return report
