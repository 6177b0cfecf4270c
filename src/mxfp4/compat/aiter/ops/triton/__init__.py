"""`aiter.ops.triton`. Only the name says Triton: calls go to the device's fastest back end."""

from mxfp4.compat.aiter.ops.triton import gemm, gemm_afp4wfp4, quant

__all__ = ["gemm", "gemm_afp4wfp4", "quant"]
