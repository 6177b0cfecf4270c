"""What a model needs once it has been given MXFP4 layers."""

import sys

import torch

from mxfp4._checkpoints.compressed_tensors import describe


def finish(model: torch.nn.Module) -> None:
    """Readies a model that has been given MXFP4 layers."""
    model.requires_grad_(False)
    transformers = sys.modules.get("transformers")
    if transformers and isinstance(model, transformers.PreTrainedModel):
        # With this, save_pretrained writes a checkpoint that says what it holds.
        model.config.quantization_config = describe(model)
