"""All the code that needs transformers, which is optional."""

from mxfp4._core import extras

extras.require("transformers", "working with Hugging Face models")
