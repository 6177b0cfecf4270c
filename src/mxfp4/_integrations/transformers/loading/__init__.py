"""Gives a model MXFP4 layers as transformers loads it, from a packed checkpoint or a float one."""
