"""Formats, layouts, the rotation, tensors and errors: plain torch, with no device code."""
