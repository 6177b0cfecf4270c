"""What the layers of one model share: the engine's settings, the warm-up and the log line."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.logger import init_logger

from mxfp4._backends import candidates
from mxfp4._core.experts import PackedExperts
from mxfp4._core.format import Activations
from mxfp4._core.tensor import PackedWeight
from mxfp4._integrations.vllm import hooks
from mxfp4._integrations.vllm.recipes import Reader, Recipe
from mxfp4._layers.warm_up import warm_up
from mxfp4._ops import checks

_logger = init_logger("vllm.mxfp4")  # vLLM shows only its own loggers
_SECTION = "mxfp4"
_MODES: dict[Activations, str] = {"unquantized": "W4A16", "fp8": "W4A8", "mxfp4": "W4A4"}


def refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"mxfp4 cannot run {what}; {advice}")


def _chosen_activations(additional: object) -> Activations | None:
    """Options go in additional_config, because vLLM's compile cache is keyed by it."""
    options = additional.get(_SECTION, {}) if isinstance(additional, dict) else {}
    if not isinstance(options, dict) or set(options) - {"activations"}:
        raise ValueError(
            f"--additional-config has {options!r} under {_SECTION!r}, but its only option is "
            'as in {"activations": "fp8"}'
        )
    activations: Activations | None = options.get("activations")
    if activations is not None:
        checks.check_activations(activations)
    return activations


def _check_features(config: Any) -> None:
    offload = config.offload_config
    # vLLM's offloaders move parameters, which packed weights are not.
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise refusal("with offloading", "leave out --cpu-offload-gb and --offload-group-size")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("with VLLM_BATCH_INVARIANT", "its order of summation follows the batch size")


class Engine:
    def __init__(self, config: Any, reader: Reader) -> None:
        _check_features(config)
        self._reader, self._activations = reader, _chosen_activations(config.additional_config)
        self.max_tokens: int = config.scheduler_config.max_num_batched_tokens
        self.has_lora = config.lora_config is not None
        self.loads_weights: bool = config.load_config.load_format != "dummy"
        self._unreported: dict[str, tuple[bool, Recipe]] = {}
        self._warm: set[Hashable] = set()

    def activations(self, recipe: Recipe) -> Activations:
        return self._activations or recipe.scheme.activations

    def enrol(self, name: str, recipe: Recipe, has_experts: bool) -> None:
        self._unreported[name] = has_experts, recipe

    def _describe(self, has_experts: bool, recipe: Recipe, device: torch.device) -> str:
        activations, scheme = self.activations(recipe), recipe.scheme
        notes = [_MODES[activations]]
        notes += [f"rule {scheme.rule}"] if activations == "mxfp4" else []
        notes += ["rotated"] if recipe.rotation else []
        if activations != scheme.activations:
            notes.append(f"in place of the checkpoint's {_MODES[scheme.activations]}")
        elif scheme.has_other_scales:
            notes.append("with other FP8 activation scales than the checkpoint's")
        backend = candidates(None, device)[0].name
        kind = "expert" if has_experts else "dense"
        return f"{kind} layers ({', '.join(notes)}) on the {backend} back end"

    def report(self, device: torch.device) -> None:
        """Acts for the first layer that has loaded, by when all have been built."""
        if not self._unreported:
            return
        self._reader.check_all_found()
        counts = Counter(self._describe(*layer, device) for layer in self._unreported.values())
        self._unreported.clear()
        is_checked = ".".join(vllm.__version__.split(".")[:2]) in hooks.CHECKED
        _logger.info(
            "mxfp4 runs %s; other layers keep vLLM's methods. Kernels cover up to %d tokens.%s",
            " and ".join(f"{count} {what}" for what, count in counts.items()),
            self.max_tokens,
            "" if is_checked else f" It has not been tested with vLLM {vllm.__version__}.",
        )

    def warm_up(
        self,
        weights: PackedWeight | PackedExperts,
        form: Hashable,
        recipe: Recipe,
        dtype: torch.dtype,
        bias_dtype: torch.dtype | None = None,
        ranks: int = 1,
    ) -> None:
        """Once for each `form`, which tells weights apart. `ranks` pool their tokens here."""
        if (key := (form, recipe, dtype, bias_dtype)) in self._warm:
            return
        warm_up(
            weights,
            self.max_tokens * ranks,
            dtype,
            activations=self.activations(recipe),
            rule=recipe.scheme.rule,
            bias_dtype=bias_dtype,
        )
        self._warm.add(key)
