"""The reader of configs, as the plug-in uses it."""

from collections.abc import Mapping
from typing import Any

from mxfp4._checkpoints import recipes
from mxfp4._checkpoints.files import CheckpointError
from mxfp4._checkpoints.recipes import FILE, NotOurs, Reader, Recipe
from mxfp4._checkpoints.targets import Site

__all__ = ["FILE", "NotOurs", "Reader", "Recipe", "Site"]


class _NeedsMxfp4(Reader):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if not self.has_mxfp4:
            raise CheckpointError(FILE, "it has no MXFP4 weights; leave out --quantization")


class CompressedTensorsReader(_NeedsMxfp4, recipes.CompressedTensorsReader):
    pass


class QuarkReader(_NeedsMxfp4, recipes.QuarkReader):
    pass


GptOssReader = recipes.PublishedReader
