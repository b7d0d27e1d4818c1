from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from torchtrace import CompiledStep, TDLambda
from torchtrace.runtime import CompileError, inductor
from torchtrace.runtime.standing import StandingCode
from torchtrace.runtime.tracing import trace


def fingerprint(step):
    return inductor._fingerprint(trace(step), {})


def test_the_cache_key_follows_code_and_layout_but_not_values():
    ones, zeros, longer = torch.ones(3), torch.zeros(3), torch.ones(4)
    key = fingerprint(lambda: ones * 2)
    assert fingerprint(lambda: zeros * 2) == key
    doubles = ones.double()
    others = [lambda: ones * 3, lambda: ones + 2, lambda: longer * 2, lambda: doubles * 2]
    assert len({key, *map(fingerprint, others)}) == 5


def test_tracing_changes_nothing():
    count = torch.zeros(())
    trace(lambda: count.add_(1))
    assert count == 0


def test_compiled_code_masks_a_non_finite_update_and_flags_it():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = TDLambda([weight], lr=0.5, gamma=0.5, lam=1)
    step = CompiledStep(lambda delta, grad: optimizer.step(td_error=delta, grads={weight: grad}))
    step(torch.tensor(0.0), torch.tensor([1.0, 0]))
    optimizer.check_finite()
    step(torch.tensor(torch.nan), torch.ones(2))
    step(torch.tensor(1.0), torch.tensor([torch.inf, 0]))
    step(torch.tensor(1.0), torch.tensor([0.0, 1]))
    assert weight.tolist() == [0.25, 0.5]
    with pytest.raises(FloatingPointError):
        optimizer.check_finite()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1, "no C++ compiler"),
        (lambda x: x + 1 if x.sum() > 0 else x, "cannot be compiled"),
        (lambda x: x + x.sum().item(), "reads the value"),
    ],
)
def test_auto_explains_once_and_runs_eagerly(function, reason, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TORCHTRACE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    step, other = CompiledStep(function, "auto"), CompiledStep(function, "auto")
    assert [each(torch.ones(1)).item() for each in (step, step, other)] == [2, 2, 2]
    assert not step.compiled
    (message,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert reason in message
    assert "\n" not in message
    with pytest.raises(CompileError):
        CompiledStep(function, True)(torch.ones(1))


def test_the_rewrites_keep_every_result():
    filters = torch.randn(16, 3, 3, 7, requires_grad=True)

    def step(a, b, wide, batch, column, row, images):
        features = torch.conv2d(images.movedim(-1, 1), filters.movedim(-1, 1))
        outer = (column * row).t()
        hidden = torch.nn.functional.layer_norm(a @ b, [40])
        products = [
            hidden @ wide[:40],
            a.T @ hidden,
            hidden.T @ a[:, :3],
            a[5:, 2:] @ b[2:] + 1,
            (a.T * 2).T[:, :7] @ b[:7],
            (wide.T * 3) @ (wide + 1)[:, 20:],
            batch @ batch.mT,
            features,
            *torch.autograd.grad(features.square().mean(), filters),
        ]
        return (*products, (outer * outer).sum(), hidden * wide[3, 4] * a.amax(1, keepdim=True)[:, :1])

    shapes = [(36, 18), (18, 40), (48, 50), (3, 20, 30), (64, 1), (1, 80), (12, 6, 5, 7)]
    args = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(CompiledStep(step)(*args), step(*args), rtol=1e-4, atol=1e-4)


def test_large_products_are_right_in_any_layout_and_follow_their_weights():
    def step(a, b):
        hidden = (a @ b.T).tanh()
        spread, sliced = b[:1, :256].expand(256, -1), b[:, 3:259]
        return (
            hidden,
            hidden @ b,
            hidden.T @ a,
            a[:, ::2] @ b[:, 1::2].T,
            a[:, 5:261] @ spread,
            hidden @ sliced,
        )

    compiled = CompiledStep(step)
    for _ in range(2):
        a, b = torch.randn(200, 520) / 8, torch.randn(264, 520) / 8
        torch.testing.assert_close(compiled(a, b), step(a, b), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "filters", "options", "is_rewritten"),
    [
        ((16, 4, 10, 10), (16, 3, 3), {}, True),
        ((6, 7, 9, 5), (5, 2, 4), {}, True),
        ((1, 3, 4, 4), (8, 4, 4), {}, True),
        ((4, 4, 10, 10), (16, 3, 3), {"padding": 1}, False),
        ((4, 4, 10, 10), (16, 3, 3), {"stride": 2}, False),
        ((4, 4, 10, 10), (16, 3, 3), {"dilation": 2}, False),
        ((4, 4, 10, 40), (16, 3, 3), {}, False),
    ],
)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_rewritten_convolution_is_torchs_own(shape, filters, options, is_rewritten, layout):
    images = torch.randn(shape).contiguous(memory_format=layout)
    weight = torch.randn(*filters, shape[1], requires_grad=True)

    def step():
        result = torch.conv2d(images, weight.movedim(-1, 1), **options)
        return result, *torch.autograd.grad(result.square().sum(), weight)

    graph = trace(step)
    assert ("convolution" not in graph.module.code) == is_rewritten
    torch.testing.assert_close(graph.module(*graph.inputs), list(step()), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("edit", "scale", "dtype"),
    [
        (lambda outer: None, 1e25, torch.float32),
        (lambda outer: outer[0].zero_(), 1, torch.float32),
        (lambda outer: torch._foreach_mul_([outer.detach()], 0.5), 1, torch.float32),
        (lambda outer: None, 200, torch.uint8),
    ],
)
def test_the_norm_of_an_outer_product_is_factored_only_where_that_is_right(edit, scale, dtype):
    column, row = (torch.rand(32, 1) * scale).to(dtype), torch.rand(32) / scale

    def step():
        outer = column * row
        edit(outer)
        return (outer * outer).sum()

    graph = trace(step)
    torch.testing.assert_close(graph.module(*graph.inputs)[0], step())


def test_machine_code_that_is_collected_while_tracing_lets_go_of_its_tensors():
    held = []
    loader = SimpleNamespace(
        get_constant_fqns=lambda: ["held0"],
        load_constants=lambda given, *_: held.extend(given.values()),
        run=print,
    )
    first, second = (StandingCode(loader, [torch.ones(3)]) for _ in range(2))
    first.bind([torch.ones(3)])
    with FakeTensorMode():
        del first
    second.bind([torch.ones(3)])
    assert [tensor.numel() for tensor in held] == [0, 3]
