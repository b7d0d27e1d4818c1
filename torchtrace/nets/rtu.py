"""Recurrent trace units (Elelimy et al., 2024): memory whose exact gradient is carried forwards."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchtrace._checks import as_count

Complex = tuple[Tensor, Tensor]
"""Real and imaginary parts, since Inductor compiles no complex numbers."""
Memory = tuple[Complex, ...]
"""h, and then its sensitivities to ν, ω and W if they are carried."""

_REACH = 16.0


class RTU(nn.Module):
    """``outputs, memory = cell(x, memory)``, from ``[..., inputs]`` to ``[..., 2 · units]``.

    ``memory=None``, or a memory of zeros, starts an episode. Each unit holds one complex number::

        r = exp(−e^ν)    θ = e^ω    a = r e^{iθ}    k = √(1 − r²)    u = (W₁ + iW₂) x
        h ← a h + k u

    ν and ω count only up to 4.
    The outputs are [Re h, Im h], with no activation. Their ``backward()`` gives the cell's weights the
    gradient through the whole episode (RTRL), and gives ``x`` that of this step. The memory holds no graph::

        S_ν ← a S_ν − e^ν a h + (e^ν r²/k) u      S_ω ← a S_ω + iθ a h      S_W ← a S_W + k xᵀ

    Args:
        longest: the units start with time constants spread from 1 to so many steps.
        carries_gradients: if false, the memory is h alone, with a graph for backpropagation through time.
    """

    def __init__(
        self, inputs: int, units: int, *, longest: float = 300.0, carries_gradients: bool = True
    ) -> None:
        super().__init__()
        inputs, units = as_count("inputs", inputs), as_count("units", units)
        self.size, self.carries_gradients = 2 * units, carries_gradients
        self.nu = nn.Parameter(-math.log(longest) * torch.rand(units))
        # A unit turns little while it remembers. A slow one that spun would lose its phase as θ learned.
        self.omega = nn.Parameter(self.nu.detach() + (0.01 + torch.rand(units)).log())
        self.real, self.imaginary = (nn.Parameter(torch.randn(units, inputs) / inputs**0.5) for _ in range(2))

    def forward(self, x: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        if not self.carries_gradients:
            return self.recur(self.project(x), memory)
        weights = (*self._bounded(), self.real, self.imaginary)
        nu, omega, real, imaginary = (weight.detach() for weight in weights)
        a, k = _coefficients(nu, omega)
        u = x @ real.mT, x @ imaginary.mT
        if memory is None:
            zero, wide = torch.zeros_like(u[0]), x.new_zeros(*u[0].shape, x.shape[-1])
            memory = (*[(zero, zero)] * 3, (wide, wide))
        h, by_nu, by_omega, by_weight = memory
        kept, rate, angle = _times(a, h), nu.exp(), omega.exp()
        opening = rate * (-2 * rate).exp() / k
        by_nu = _plus(_plus(_times(a, by_nu), -rate, kept), opening, (u[0].detach(), u[1].detach()))
        by_omega = _plus(_times(a, by_omega), angle, (-kept[1], kept[0]))
        by_weight = _times((a[0][:, None], a[1][:, None]), by_weight)
        by_weight = by_weight[0] + k[:, None] * x.detach()[..., None, :], by_weight[1]
        h = _plus(kept, k, u)
        outputs = _Sensitive.apply(*h, *by_nu, *by_omega, *by_weight, *weights)
        return torch.cat(outputs, -1), ((h[0].detach(), h[1].detach()), by_nu, by_omega, by_weight)

    def project(self, x: Tensor) -> Tensor:
        """The part of a step that needs no memory, so that a sequence can do it all at once: k u."""
        k = _coefficients(*self._bounded())[1][:, None]
        return x @ torch.cat([k * self.real, k * self.imaginary]).mT

    def recur(self, projected: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        h: Any = projected.chunk(2, -1)
        if memory is not None:
            h = _plus(h, 1.0, _times(_coefficients(*self._bounded())[0], memory[0]))
        return torch.cat(h, -1), (tuple(h),)

    def _bounded(self) -> tuple[Tensor, Tensor]:
        """Where a gradient vanishes, a rule that divides by its size would drive ν and ω on to overflow."""
        return self.nu.clamp(-_REACH, _REACH / 4), self.omega.clamp(-2 * _REACH, _REACH / 4)


class _Sensitive(torch.autograd.Function):
    """Passes h through. With c = ∂/∂Re h + i ∂/∂Im h, a weight's gradient is Re(c̄ S), and W₂'s S is i S_W."""

    generate_vmap_rule = True

    @staticmethod
    def forward(real: Tensor, imaginary: Tensor, *others: Tensor) -> Complex:
        return real.clone(), imaginary.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[2:8])

    @staticmethod
    def backward(ctx: Any, real: Tensor, imaginary: Tensor) -> tuple[Tensor | None, ...]:
        nu_re, nu_im, omega_re, omega_im, weight_re, weight_im = ctx.saved_tensors
        c = real[..., None], imaginary[..., None]
        grads = (
            (real * nu_re + imaginary * nu_im).sum_to_size(real.shape[-1:]),
            (real * omega_re + imaginary * omega_im).sum_to_size(real.shape[-1:]),
            (c[0] * weight_re + c[1] * weight_im).sum_to_size(weight_re.shape[-2:]),
            (c[1] * weight_re - c[0] * weight_im).sum_to_size(weight_re.shape[-2:]),
        )
        return real, imaginary, *[None] * 6, *grads


def _coefficients(nu: Tensor, omega: Tensor) -> tuple[Complex, Tensor]:
    """a and k."""
    rate, angle = nu.exp(), omega.exp()
    r = (-rate).exp()
    return (r * angle.cos(), r * angle.sin()), (-torch.expm1(-2 * rate)).sqrt()


def _times(left: Complex, right: Complex) -> Complex:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


def _plus(left: Complex, scale: Tensor | float, right: Complex) -> Complex:
    return left[0] + scale * right[0], left[1] + scale * right[1]
