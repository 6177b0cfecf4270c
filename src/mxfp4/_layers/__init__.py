"""Modules with MXFP4 weights, and the choice of which layers to replace."""
