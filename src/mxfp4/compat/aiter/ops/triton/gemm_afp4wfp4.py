"""`aiter.ops.triton.gemm_afp4wfp4`: the module's older path, which vLLM and SGLang import."""

from mxfp4.compat.aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import (
    gemm_afp4wfp4,
    gemm_afp4wfp4_preshuffle,
    gemm_afp4wfp4_preshuffled_weight_scales,
)

__all__ = ["gemm_afp4wfp4", "gemm_afp4wfp4_preshuffle", "gemm_afp4wfp4_preshuffled_weight_scales"]
