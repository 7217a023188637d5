import pytest
import torch

from tests.kernels.cases import Paged, assert_accurate
from thermo_engine.checkpoint import Rope
from thermo_engine.kernels.interface import QKNormWeights

# heads, KV heads, head size
SHAPES = [(9, 3, 64), (4, 2, 128), (12, 2, 128), (8, 1, 64), (3, 3, 2), (7, 1, 24), (10, 2, 80)]
# lengths, shared prefix, how many last tokens of each are queries
LAYOUTS = {
    "decode": ([1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 130], 0, 1),
    "prefill": ([70], 0, None),
    "chunks and decode": ([150, 40, 66, 5], 0, [37, 1, 3, 5]),
    "drafts": ([70, 131, 64, 66, 9], 0, [8, 4, 1, 3, 8]),
    "shared prefix": ([131, 131, 140, 129, 200, 131, 150], 128, 1),
    "ragged prefix": ([90, 97, 85, 130], 83, [1, 1, 2, 40]),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_with_a_tau_for_each_row_and_head(backend, shape, layout):
    lengths, prefix, last = LAYOUTS[layout]
    case = Paged(backend, shape, lengths, prefix)
    case.fill()
    case.check(case.rows(last))


@pytest.mark.parametrize("group", range(1, 9))
def test_every_group_size_over_a_long_shared_prefix(backend, group):
    case = Paged(backend, (group, 1, 64), [1030, 1025, 1024, *[520] * (16 // group)], 515)
    case.fill()
    case.check(case.rows([9, 1, 2, *[1] * (16 // group)]))


@pytest.mark.parametrize("tau", [1e-4, 1e4])
def test_attention_at_the_ends_of_taus_range(backend, tau):
    case = Paged(backend, (4, 2, 64), [150])
    case.tau.fill_(tau)
    case.gains[0].fill_(1)
    case.fill()
    case.check(case.rows(3))


def test_attention_entropy_is_over_the_32_largest_weights(backend):
    case = Paged(backend, (6, 2, 64), [1, 20, 32, 33, 200])
    case.fill()
    rows = case.rows(2)
    entropy = torch.full((len(rows), 6), torch.nan, device=backend.device)
    assert torch.equal(case.attend(rows, entropy), case.attend(rows))
    torch.testing.assert_close(entropy.cpu().double(), case.entropy(rows, 32), atol=1e-4, rtol=0)


@pytest.mark.parametrize("top", [1, 2, 700, 4096])
def test_attention_entropy_over_any_number_of_weights_with_ties(backend, top):
    case = Paged(backend, (2, 1, 64), [1100, 530, 40])
    case.kv[1] = case.kv[1][torch.arange(530) % 7]
    case.q[2].zero_()
    case.fill()
    rows = case.rows(1)
    entropy = torch.full((len(rows), 2), torch.nan, device=backend.device)
    case.attend(rows, entropy, top=top)
    torch.testing.assert_close(entropy.cpu().double(), case.entropy(rows, top), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(4, 2, 64), (3, 1, 24)], ids=str)
@pytest.mark.parametrize("order", ["none", "before", "after"])
def test_rope_and_qk_norm(backend, shape, order):
    case, (_, kv_heads, size) = Paged(backend, shape, [40]), shape
    frequencies = 100.0 ** -torch.linspace(0, 1, size // 2)
    weights = 1 + 0.3 * torch.randn(2, size)
    norm = (
        None if order == "none" else QKNormWeights(*map(backend.vector, weights), 1e-6, before_rope=order == "before")
    )

    def expected(x, weight):
        def normed(y):
            return torch.nn.functional.rms_norm(y, [size], weight.double(), 1e-6)

        x = normed(x.double()) if order == "before" else x.double()
        turn = 1.1 * torch.exp(1j * torch.arange(40.0).double()[:, None, None] * frequencies.double())
        turned = torch.complex(*x.chunk(2, -1)) * turn
        x = torch.cat([turned.real, turned.imag], -1)
        return normed(x) if order == "after" else x

    q = case.store(case.rows(), norm, Rope(tuple(frequencies.tolist()), 1.1))
    case.q[0] = expected(case.q[0], weights[0])
    assert_accurate(q, case.q[0], 5e-5)
    # Keys can be seen only through attention. A rare one rounds the other way in 16 bits.
    case.kv[0][:, :kv_heads] = expected(case.kv[0][:, :kv_heads], weights[1]).to(backend.cache_dtype).float()
    found = case.attend(case.rows(), q=q)
    if found.dtype != torch.float32:
        case.check(case.rows(), found)
        return
    error = (found - case.expected(case.rows())).abs()
    assert error.max() < (1e-4 if backend.dtype == torch.float32 else 3e-3)
    assert error.median() < 1e-5


def test_values_are_rounded_as_torch_rounds_them(backend):
    case = Paged(backend, (1, 1, 64), [1] * 8)
    for index, kv in enumerate(case.kv):
        kv[0, 1] = torch.randn(64) * 10.0 ** (4 - 1.7 * index)  # From near the largest float16 to subnormal ones.
    case.kv[0][0, 1, :3] = torch.tensor([2049.0, 2051.0, -65519.0])
    found = case.attend(case.rows())
    assert torch.equal(found, torch.stack(case.kv)[:, 0, 1].to(backend.cache_dtype).to(found.dtype))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(backend, value):
    case = Paged(backend, (2, 1, 64), [5])
    case.kv[0][0, 1, 7] = value
    assert not case.attend(case.rows())[:, 7].isfinite().any()


def test_tokens_are_taken_from_the_last_draws_and_stored_with_their_pages(backend):
    case = Paged(backend, (2, 1, 64), [3, 20, 40])
    rows = [(0, 2), (1, 15), (1, 16), (2, 39)]
    step = case.step(rows)
    state = step.state
    state.cached_tokens = torch.full((len(case.cache), state.page_size), -7, dtype=torch.int32, device=backend.device)
    state.sampled[:3] = torch.tensor([[50, 0, 1.5], [-1, 0, 0], [70, 0, 1.25]])
    state.reals[[0, 2], -1], step.gains[:] = 1.25, 0.5
    step.tokens[:] = torch.tensor([~2, 5, ~1, ~0])
    backend.store_tokens(step)
    places = [(case.tables[slot, position // state.page_size], position % state.page_size) for slot, position in rows]
    assert step.tokens.tolist() == [int(state.cached_tokens[place]) for place in places] == [70, 5, 0, 50]
    assert step.gains.tolist() == [0, 0.5, 0.5, 0.5]  # Only the first draw's entropy is not above its gate.
    assert (state.cached_tokens != -7).sum() == 4


def test_copied_pages_hold_the_same_keys_and_values(backend):
    case = Paged(backend, (4, 2, 64), [20])
    q = case.store(case.rows())
    before = case.attend(case.rows(), q=q)
    last = int(case.tables[0, -1])
    backend.copy_pages(case.cache[None], [(last, 0)])
    case.cache[last].view(torch.int16).fill_(-1)
    case.tables[0, -1] = 0
    assert torch.equal(case.attend(case.rows(), q=q), before)
