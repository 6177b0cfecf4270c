"""`aiter.ops.triton.gemm.basic`."""

from mxfp4.compat.aiter.ops.triton.gemm.basic import gemm_afp4wfp4

__all__ = ["gemm_afp4wfp4"]
