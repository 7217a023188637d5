"""What only the C++ kernels promise: the same bits in any batch, and an exception for any bad buffer."""

import numpy as np
import pytest
import torch

from tests.kernels.cases import Paged, make_draws, sample
from thermo_engine.kernels import _cpu
from thermo_engine.kernels.cpu import CpuBackend

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
every_set = pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())


@every_set
@every_dtype
def test_a_rows_product_has_the_same_bits_in_any_batch(instruction_set, dtype):
    alone, together = (CpuBackend(instruction_set, dtype, threads) for threads in (1, 3))
    x, part = torch.randn(41, 100), (torch.randn(50, 100), torch.randn(50))
    for operation, matrix in (("linear", alone.pack(part)), ("swiglu", alone.pack_gated(part, part))):
        expected = torch.cat([getattr(alone, operation)(row[None], matrix) for row in x])
        for rows in (2, 7, 12, 41):
            assert torch.equal(getattr(together, operation)(x[-rows:], matrix), expected[-rows:])


@every_set
@every_dtype
@pytest.mark.parametrize("threads", [1, 3])
def test_a_rows_attention_has_the_same_bits_in_prefill_decode_and_a_group(instruction_set, dtype, threads):
    case = Paged(CpuBackend(instruction_set, dtype, threads), (9, 3, 64), [200, 150, 171, 140], prefix=133)
    rows = case.rows()
    prefill = dict(zip(rows, case.attend(rows), strict=True))
    for batch in (case.rows(1), case.rows(9), *([row] for row in rows[::37])):
        assert torch.equal(case.attend(batch), torch.stack([prefill[row] for row in batch]))


@every_set
def test_large_channels_lose_nothing_to_rounding(instruction_set):
    backend, weight = CpuBackend(instruction_set, torch.bfloat16, 2), torch.randn(70, 200).bfloat16()
    x = torch.randn(14, 200).bfloat16().float()
    x.scatter_(1, torch.rand(14, 200).topk(8).indices, 50 + torch.randn(14, 8))
    out = backend.linear(x, backend.pack((weight, None)))
    torch.testing.assert_close(out.double(), x.double() @ weight.double().T, atol=1e-3, rtol=0)


@pytest.mark.in_process
def test_pages_past_two_to_the_31_elements():
    backend = CpuBackend(_cpu.instruction_sets()[0], torch.bfloat16, 2)
    case = Paged(backend, (4, 2, 128), [40])
    first = 2**31 // case.cache[0].numel() + 1
    case.cache = backend.new_cache(1, first + 5, 2, 128)[0]  # Only the pages that are written take memory.
    case.tables += first
    case.check(case.rows())


def mistakes(backend):
    matrix, x = backend.pack((torch.randn(40, 32), None)), torch.randn(3, 32)

    def attend(change):
        case = Paged(backend, (4, 2, 64), [20])
        q = case.store(case.rows())
        change(case)
        case.attend(case.rows(), q=q)

    return {
        "a wider input": lambda: backend.linear(torch.randn(3, 33), matrix),
        "a strided input": lambda: backend.linear(torch.randn(32, 3).T, matrix),
        "a float64 input": lambda: backend.linear(x.double(), matrix),
        "an integer input": lambda: backend.linear(x.int(), matrix),
        "a short output": lambda: backend.linear(x, matrix, torch.empty(2, 40)),
        "a wide output": lambda: backend.linear(x, matrix, torch.empty(3, 65)),
        "a short norm": lambda: backend.add_norm(x, None, torch.ones(31), 1e-6),
        "a token past the table": lambda: backend.embed(torch.tensor([64], dtype=torch.int32), matrix),
        "a negative token": lambda: backend.embed(torch.tensor([-1], dtype=torch.int32), matrix),
        "a page past the cache": lambda: attend(lambda case: case.tables.fill(len(case.cache))),
        "a negative page": lambda: attend(lambda case: case.tables.fill(-1)),
        "a short page table": lambda: attend(lambda case: setattr(case, "tables", case.tables[:, :1].copy())),
        "a draw past the logits": lambda: sample(backend, x, make_draws(rows=3)),
        "a forced token past the logits": lambda: sample(backend, x, make_draws(forced=32)),
        "a seen token past the logits": lambda: sample(backend, x, make_draws(seen=[32], penalty=2)),
        "a temperature of NaN": lambda: sample(backend, x, make_draws(temperature=np.nan)),
    }


def test_a_mistake_in_python_is_an_exception():
    for name, mistake in mistakes(CpuBackend("portable", torch.float32, 2)).items():
        try:
            mistake()
        except ValueError:
            continue
        pytest.fail(f"{name} was accepted")
