"""Has transformers' own `from_pretrained` give MXFP4 checkpoints to our loader."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mxfp4._checkpoints import compressed_tensors, published, quark
from mxfp4._integrations.transformers.internals import AUTO_QUANTIZATION_CONFIG_MAPPING
from mxfp4._integrations.transformers.loading.loader import CheckpointConfig

_IS_OURS: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    compressed_tensors.METHOD: compressed_tensors.has_mxfp4,
    quark.METHOD: quark.has_mxfp4,
    # That is how transformers records a wish for floats.
    published.GPT_OSS: lambda config: not config.get("dequantize"),
}


@dataclass(frozen=True)
class _Chooser:
    """Takes the place of a method's config class, of which transformers calls only `from_dict`."""

    is_ours: Callable[[Mapping[str, Any]], bool]
    theirs: Any

    def from_dict(self, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_ours(config):
            return CheckpointConfig()
        return self.theirs.from_dict(config, *args, **kwargs)


def patch() -> None:
    configs: dict[str, Any] = AUTO_QUANTIZATION_CONFIG_MAPPING
    for method, is_ours in _IS_OURS.items():
        if not isinstance(configs[method], _Chooser):
            configs[method] = _Chooser(is_ours, configs[method])
