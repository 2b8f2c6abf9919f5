"""Complex tensors under `torch.compile`, and as arguments of `jit`."""

import pytest
import torch
from torch.testing import assert_close

import treadle


def rotary(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2)


@pytest.mark.slow
def test_a_rotary_embedding_compiles_whole(compiled):
    x, angles = torch.randn(2, 5, 16), torch.randn(5, 8)
    assert_close(compiled(rotary)(x, angles), rotary(x, angles))


@pytest.mark.slow
def test_each_op_that_takes_complex_tensors_agrees_with_torch(compiled):
    def function(z, x, k):
        w = torch.complex(x, -x) * 0.5j + torch.conj_physical(z) - 2
        filled = torch.full((4, 4), 1j) + torch.zeros_like(z) + torch.ones(4, dtype=z.dtype)
        moved = torch.cat([w.t(), z.flip(0).roll(1, 1)]), torch.stack(z.unbind()), z.repeat(2, 1)
        picked = z[k], z.index_select(1, k), torch.nn.functional.pad(z, (1, 2)), z.split(3)[1] * 1
        mixed = w @ z, z[None] @ w[None], z @ w[0], z[0] @ w[1], w.sum(0), w.mean(), filled
        curves = w.exp(), w.log(), w.sqrt(), w.sin(), w.cos(), w.sinh(), w.cosh(), w.tanh(), 1 / w
        parts = w.abs(), w.angle(), x.angle(), w.real * 2, -w.imag, w.to(torch.complex128)
        return *moved, *picked, *mixed, *curves, *parts, torch.where(x > 0, z, x), w / z, w**2

    arguments = torch.randn(4, 4, dtype=torch.complex64), torch.randn(4, 4), torch.tensor([2, 0])
    got = compiled(function, backend="reference")(*arguments)
    assert_close(got, function(*arguments), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_other_ops_on_complex_tensors_run_in_torch(compiled):
    def function(z):
        return torch.vdot(z * 2, z.conj() + 1), z.var()

    z = torch.randn(6, dtype=torch.complex128)
    with pytest.warns(UserWarning, match="complex numbers"):
        assert_close(compiled(function, strict=False, backend="reference")(z), function(z))


def test_jit_takes_and_gives_complex_tensors():
    z = torch.randn(3, 4, dtype=torch.complex128)
    turned = treadle.jit(lambda z: z * 1j, backend="reference")
    assert_close(turned(z.t()), z.t() * 1j)
    with pytest.raises(treadle.UnsupportedError, match="resolve_conj"):
        turned(z.conj())
