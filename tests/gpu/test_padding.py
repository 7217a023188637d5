"""The choice of a small batch's padding, on stand-ins for a device's timings and bits."""

import pytest
import torch

from thermo_engine.kernels.gpu import cuda
from thermo_engine.kernels.gpu.backend import TritonBackend


@pytest.mark.parametrize(
    ("microseconds", "other_bits", "expected"),
    [
        ([10, 10, 10, 11, 12, 15], [], 2),
        ([150, 150, 150, 150, 150, 15], [], 128),
        ([90, 90, 90, 12, 13, 20], [], 32),
        ([10.4, 10.2, 10.3, 10.1, 10.2, 10], [], 2),
        ([5, 5, 10, 11, 12, 15], [2, 8], 16),
        ([5, 5, 5, 5, 12, 15], [32], 64),
        ([1, 1, 1, 1, 1, 99], [64], 128),
    ],
    ids=["none", "slow below 128", "slow below 32", "noise", "fast but other bits", "other bits between", "only 128"],
)
def test_the_fastest_padding_that_keeps_the_bits(microseconds, other_bits, expected):
    def multiply(rows):
        return torch.arange(rows) + 0.001 * (rows in other_bits)

    times = dict(zip(cuda.PADDED_ROWS, microseconds, strict=True))
    assert cuda.choose_min_rows(multiply, lambda call: times[len(call())]) == expected


def test_a_shape_is_measured_once_and_its_small_batches_are_padded(monkeypatch):
    backend, multiplied = TritonBackend(torch.device("cpu"), torch.float16), []

    def multiply(x, matrix, out=None):
        multiplied.append(len(x))
        return (x.double() @ matrix[0].double().T).float()

    monkeypatch.setattr(backend, "_multiply", multiply)
    monkeypatch.setattr("triton.testing.do_bench", lambda call, **_: 9 if (rows := len(call())) < 32 else rows / 32)
    weight, x = torch.randn(5, 8).half(), torch.randn(40, 8).half()
    backend._measure_padding(weight)
    multiplied.clear()
    backend._measure_padding(weight.clone())
    for rows in (1, 31, 40):
        torch.testing.assert_close(backend.linear(x[:rows], (weight, None)), x[:rows].float() @ weight.float().T)
    backend.linear(x[:1], (weight[:3], None))
    assert multiplied == [32, 32, 40, 2]
