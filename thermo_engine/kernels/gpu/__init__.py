"""The GPU back ends: Triton kernels around cuBLAS. Importing any module here imports triton."""
