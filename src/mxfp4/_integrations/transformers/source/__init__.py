"""Opens a Hugging Face model's folder, and matches its tensors to the model's parameters."""

from mxfp4._integrations.transformers.source.model import Source

__all__ = ["Source"]
