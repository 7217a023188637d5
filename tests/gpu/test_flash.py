"""The flash back end against a stand-in for flash-attn. With a GPU and the real thing, the kernel table runs that.

The stand-in makes the checks that `mha_varlen_fwd` makes in version 2.8.3, and computes what its documentation says.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from tests.kernels.cases import Paged
from thermo_engine import InputError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU can run the real thing")


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, block_table):
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == block_table.dtype == torch.int32
    assert all(x.stride(-1) == 1 for x in (q, k, v, block_table, cu_seqlens_q, cu_seqlens_k))
    assert (k.shape, k.shape[1] % 256, q.shape[1] % k.shape[2], k.shape[3]) == (v.shape, 0, 0, q.shape[2])
    assert len(cu_seqlens_q) == len(cu_seqlens_k) == len(block_table) + 1
    assert (max_seqlen_q, max_seqlen_k, causal) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max(), True)
    out = []
    for queries, length, pages in zip(
        q.split(cu_seqlens_q.diff().tolist()), cu_seqlens_k.diff().tolist(), block_table, strict=True
    ):
        inputs = (x.transpose(0, 1).float() for x in (queries, *(x[pages].flatten(0, 1)[:length] for x in (k, v))))
        mask = causal_lower_right(len(queries), length)._materialize()
        out.append(torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(out).to(q.dtype)


@pytest.fixture
def flash(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    from thermo_engine.kernels.gpu.flash import FlashBackend

    return FlashBackend


@pytest.mark.parametrize("last", [1, [30, 1, 5]], ids=["decode", "mixed"])
def test_tau_is_folded_into_q(flash, last):
    case = Paged(flash(torch.device("cpu"), torch.float16), (6, 2, 64), [300, 257, 270], prefix=256)
    case.fill()
    case.check(case.rows(last))


def test_what_flash_attn_lacks_is_refused(flash):
    with pytest.raises(InputError, match="float32"):
        flash(torch.device("cpu"), torch.float32)
    with pytest.raises(InputError, match="multiples of 8"):
        flash(torch.device("cpu"), torch.float16).accept(SimpleNamespace(head_dim=20))
