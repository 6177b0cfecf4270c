"""The class that vLLM knows us by. The rest of the plug-in is imported once the flag is given."""

from typing import Any

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "mxfp4_kernels"


class Selector(QuantizationConfig):
    """vLLM calls only its class methods."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, *args: Any, **kwargs: Any
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        from mxfp4._integrations.vllm import hooks

        hooks.check()
        from mxfp4._integrations.vllm import configs

        return configs.for_checkpoint(config)

    @staticmethod
    def get_config_filenames() -> list[str]:
        # vLLM looks for other files only if config.json has no quantization_config.
        raise ValueError(
            f"--quantization {NAME} needs an MXFP4 checkpoint, but this one has no "
            "quantization_config; quantise it with `mxfp4 convert`"
        )
