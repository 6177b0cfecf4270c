"""Turns a file of plain text, or of JSON records, into windows of tokens for a model."""

from mxfp4._integrations.transformers.texts.tokenizer import open_tokenizer
from mxfp4._integrations.transformers.texts.windows import (
    WINDOW,
    Text,
    check_vocabulary,
    longest_window,
)

__all__ = ["WINDOW", "Text", "check_vocabulary", "longest_window", "open_tokenizer"]
