"""Builds the shared NVIDIA kernels and Hopper's own for sm_90a."""

from mxfp4._backends.nvidia.build import NvidiaKernel

CTA_SHARED_BYTES = 227 * 1024


class CudaKernel(NvidiaKernel):
    package = __package__
    architecture = "sm_90a"
    most_shared_bytes = CTA_SHARED_BYTES


sources = CudaKernel.sources
