"""The GPU back ends: Triton kernels around cuBLAS."""

# Given to every launch, since Triton's default is changing, and the settings were measured with it on.
FMA = {"enable_fp_fusion": True}
