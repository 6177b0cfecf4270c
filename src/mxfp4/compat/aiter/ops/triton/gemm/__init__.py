"""`aiter.ops.triton.gemm`."""

from mxfp4.compat.aiter.ops.triton.gemm import basic

__all__ = ["basic"]
