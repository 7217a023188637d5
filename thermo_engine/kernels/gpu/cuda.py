"""The calls that need a real CUDA device: cuBLAS's settings and graph capture."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_settings_lock = threading.RLock()


@contextlib.contextmanager
def without_split_k() -> Iterator[None]:
    """So that cuBLAS sums a row's products in one order, whatever the batch. The switches are process-wide."""
    cuda = torch.backends.cuda
    with _settings_lock:
        library, matmul = cuda.preferred_blas_library(), cuda.matmul
        reduction = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction_split_k
        try:
            cuda.preferred_blas_library("cublaslt")
            matmul.allow_bf16_reduced_precision_reduction = (False, False)
            yield
        finally:
            matmul.allow_bf16_reduced_precision_reduction = reduction
            cuda.preferred_blas_library(library)


class GraphPool:
    """Graphs that share their working memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._memory: Any = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # A pool whose graphs have all been freed cannot be used again.

    def capture(self, compute: Callable[[], T]) -> Callable[[], T]:
        # A first run compiles kernels and gives cuBLAS its workspace for this stream. Neither can be captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            compute()
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            out = compute()

        def replay() -> T:
            graph.replay()
            return out

        return replay
