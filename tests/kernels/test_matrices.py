import pytest
import torch

from tests.kernels.cases import assert_accurate

# rows, inputs, outputs: on and around every tile, chunk, slab and pass boundary.
SHAPES = [(1, 1, 1), (1, 576, 96), (2, 15, 17), (3, 16, 32), (5, 17, 33), (7, 33, 31), (13, 64, 48), (25, 130, 70)]
SHAPES += [(110, 96, 200), (77, 4100, 40)]


def projection(outputs, inputs, dtype, bias=True):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype) if bias else None


def apply(x, weight, bias):
    return x.cpu().double() @ weight.double().T + (0 if bias is None else bias.double())


def exact_input(rows, inputs, backend):
    """Back ends may round a matmul's input to the dtype, so it is given already rounded."""
    return torch.randn(rows, inputs).to(backend.device, backend.dtype).float()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_linear_joins_its_parts(backend, rows, inputs, outputs):
    parts = [projection(outputs, inputs, backend.dtype), projection(7, inputs, backend.dtype, bias=False)]
    x = exact_input(rows, inputs, backend)
    expected = torch.cat([apply(x, *part) for part in parts], 1)
    assert_accurate(backend.linear(x, backend.pack(*parts)), expected, 2e-5)


@pytest.mark.parametrize("rows", range(1, 14))
def test_linear_fills_a_given_buffer_and_no_more(backend, rows):
    part, x = projection(37, 20, backend.dtype, bias=False), exact_input(rows, 20, backend)
    buffer = torch.full((rows + 1, 37), torch.nan, device=backend.device)
    backend.linear(x, backend.pack(part), buffer[:rows])
    assert_accurate(buffer[:rows], apply(x, *part), 1e-5)
    assert buffer[rows].isnan().all()


@pytest.mark.parametrize("rows", [1, 13])
def test_precise_linear_does_not_round_its_input(backend, rows):
    part, x = projection(37, 100, backend.dtype), torch.randn(rows, 100).to(backend.device)
    backend.enable_precise_linear()
    assert_accurate(backend.precise_linear(x, backend.pack(part)), apply(x, *part), 2e-5)


def test_inputs_are_rounded_to_nearest_if_at_all(backend):
    x = torch.randn(9, 40).to(backend.device)
    out = backend.linear(x, backend.pack((torch.eye(40, dtype=backend.dtype), None)))
    assert ((out == x) | (out == x.to(backend.dtype).float())).all()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("bias", [False, True])
def test_swiglu(backend, rows, inputs, outputs, bias):
    gate, up = (projection(outputs, inputs, backend.dtype, bias) for _ in range(2))
    x = exact_input(rows, inputs, backend)
    expected = apply(x, *gate) * apply(x, *gate).sigmoid() * apply(x, *up)
    assert_accurate(backend.swiglu(x, backend.pack_gated(gate, up)), expected, 5e-5)


def test_swiglu_of_huge_gates_is_finite(backend):
    one = (torch.ones(1, 1, dtype=backend.dtype), None)
    out = backend.swiglu(
        torch.tensor([[-4096.0], [-128.0], [0.0], [128.0]]).to(backend.device), backend.pack_gated(one, one)
    )
    torch.testing.assert_close(out.flatten().float().cpu(), torch.tensor([0.0, 0.0, 0.0, 128.0**2]))


@pytest.mark.parametrize(("vocab", "hidden"), [(1, 1), (33, 17), (400, 96)])
def test_embed_returns_the_stored_rows(backend, vocab, hidden):
    weight, _ = projection(vocab, hidden, backend.dtype)
    tokens = torch.tensor([vocab - 1, 0, vocab // 2, 0], dtype=torch.int32)
    assert torch.equal(
        backend.embed(tokens.to(backend.device), backend.pack((weight, None))).cpu(), weight[tokens].float()
    )


@pytest.mark.parametrize(("rows", "hidden"), [(1, 1), (3, 15), (9, 17), (20, 576), (2, 2050)])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_add_norm(backend, rows, hidden, scale):
    residual, update, weight = scale * torch.randn(rows, hidden), scale * torch.randn(rows, hidden), torch.randn(hidden)
    total = residual + update
    expected = torch.nn.functional.rms_norm(total.double(), [hidden], weight.double(), 1e-5)
    residual = residual.to(backend.device)
    for addend in (update.to(backend.device), None):
        out = backend.add_norm(residual, addend, backend.vector(weight), 1e-5)
        assert torch.equal(residual.cpu(), total)
        assert_accurate(out, expected, 1e-5)
