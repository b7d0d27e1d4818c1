import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from tests import runs
from torchtrace import CompiledStep, TDLambda


def is_taped(step):
    return step._backend.mode == "tape" and any(step._variants.values())


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.add(b, alpha=2),
    lambda a, b: 1.5 - a,
    lambda a, b: a * b * 2,
    lambda a, b: a / b,
    lambda a, b: a.div(2, rounding_mode="floor"),
    lambda a, b: (-a).abs().sqrt() + a.rsqrt() + a.reciprocal() + a.log(),
    lambda a, b: (a == b) | ~(a > 0.5),
    lambda a, b: a**2 + 0.5**b,
    lambda a, b: a.clamp(-1, 1) + a.clamp(max=b) + a.clamp(min=0.5),
    lambda a, b: a.lerp(b, 0.25),
    lambda a, b: a.addcmul(b, b) + a.addcdiv(b, a) + a.addcmul(b, b, value=3),
    lambda a, b: a.clone().mul_(b).unsqueeze_(0),
    lambda a, b: torch.zeros_like(a).add_(b),
    lambda a, b: a.copy_(b),
    lambda a, b: (
        a.maximum(b),
        a.minimum(b),
        a.clamp_min(b),
        a.clamp_max(1),
        a.relu(),
        a < b,
        a <= 1,
        a >= b,
    ),
    lambda a, b: (
        a % 3,
        a // 2,
        a % -1.5,
        a.float().hypot(b.float()),
        a.float().hardshrink(),
        a.float().norm(),
    ),
    lambda a, b: ((a.long() >> 1) ^ (b.long() & 5), a.byte() + 200),
    lambda a, b: a.reshape(-1).index_select(0, b.long().reshape(-1) % a.numel()),
    lambda a, b: a.reshape(-1).index_put(
        (b.long().reshape(-1)[:1] % a.numel(),), a.reshape(-1)[:1] * a.sum()
    ),
    lambda a, b: (torch.where(b * 1 > 0, a * a, b).clone() + 1, torch.where(a > 0, a < 1, b > 1) | (a > b)),
    lambda a, b: (
        (c := a * 2) + c.flip(-1) * 3,
        (d := a + b) * d,
        c.float().lerp(d.float() + 1, a * 0.1) - 1,
    ),
    lambda a, b: (a.long(), a.double(), a.bool(), a.bfloat16() * 3),
    lambda a, b: torch.stack([a, a * 2], -1),
    lambda a, b: torch.where(b > 0, a, b),
    lambda a, b: a.masked_fill(b > 0, 0),
    lambda a, b: (a.sum(), a.sum(0), a.sum(-1, keepdim=True), a.sum(dtype=torch.float64)),
    lambda a, b: (a.mean(), a.mean(0), a.amax(-1), a.argmax(-1), a.max(0)[0]),
    lambda a, b: torch.cat([a.t() @ a, a]).roll(1, 0),
    lambda a, b: functional.leaky_relu(functional.layer_norm(a, a.shape[-1:])),
]
DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.int64, torch.bool])
SHAPES = st.sampled_from(
    [((), ()), ((1,), ()), ((1, 3), (1, 1)), ((4, 3), (3,)), ((4, 1), (4, 1)), ((90, 3), (90, 1))]
)


@pytest.mark.parametrize("operation", OPERATIONS)
@settings(max_examples=12)
@given(shapes=SHAPES, dtypes=st.tuples(DTYPES, DTYPES))
def test_each_spelling_is_what_torch_does(operation, shapes, dtypes):
    taped = CompiledStep(operation, "tape")
    for _ in range(3):
        ours = [
            (torch.randn(shape) * 2).round(decimals=1).to(d) for shape, d in zip(shapes, dtypes, strict=True)
        ]
        theirs = [tensor.clone() for tensor in ours]
        try:
            expected = operation(*theirs)
        except (RuntimeError, IndexError, TypeError):
            # Hypothesis draws again, and fails if torch refuses too many of the inputs.
            assume(False)
        assert_close((taped(*ours), ours), (expected, theirs), equal_nan=True, rtol=1e-4, atol=1e-4)
    assert is_taped(taped)


def test_a_replay_draws_anew_and_leaves_earlier_results_alone():
    count = torch.zeros(())
    step = CompiledStep(lambda: (count.add_(1) * 1, torch.rand(())), "tape")
    counts, draws = zip(*[step() for _ in range(4)], strict=True)
    assert [count.item() for count in counts] == [1, 2, 3, 4]
    assert len({draw.item() for draw in draws}) == 4


def test_the_optimizer_acts_at_its_place_in_the_step():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = TDLambda([weight], lr=0.5, gamma=0.5, lam=1)

    def learn(delta, grad):
        before = weight.sum()
        optimizer.step(td_error=delta, grads={weight: grad})
        return before, weight.sum()

    step = CompiledStep(learn, "tape")
    sums = [[each.item() for each in step(torch.tensor(1.0), torch.ones(2))] for _ in range(3)]
    assert sums == [[0, 1], [1, 2.5], [2.5, 4.25]]
    step(torch.tensor(torch.nan), torch.ones(2))
    with pytest.raises(FloatingPointError):
        optimizer.check_finite()
    assert weight.sum() == 4.25


def test_it_follows_tensors_whose_memory_moves():
    weight = torch.ones(4)
    step = CompiledStep(lambda x: x * weight, "tape")
    with torch.inference_mode():
        assert step(torch.ones(4)).sum() == 4
    weight.share_memory_().fill_(2)
    assert step(torch.ones(4)).sum() == 8
    weight.data = torch.full([4], 3.0)
    assert step(torch.ones(4)).sum() == 12
    assert is_taped(step)


def test_rehearsing_leaves_batch_statistics_alone():
    norm = torch.nn.BatchNorm1d(2)
    CompiledStep(norm, "tape")(torch.ones(4, 2))
    assert_close(norm.running_mean, torch.full([2], 0.1))


def test_an_operation_may_change_its_argument_and_return_nothing():
    @torch.library.custom_op("tests::bump", mutates_args=["count"])
    def bump(count: torch.Tensor) -> None:
        count.add_(1)

    count = torch.zeros(())
    step = CompiledStep(lambda: bump(count), "tape")
    step(), step()
    assert (count.item(), is_taped(step)) == (2, True)


@pytest.mark.parametrize(
    "options",
    [
        "algo=qsigma learning_starts=20 prioritized=true double_q=true",
        "algo=retrace learning_starts=20 env=Taxi-v4 num_envs=3",
        "algo=sarsa online=true net=tiles optimizer=sgd env=MountainCar-v0",
        "algo=q_lambda optimizer=streamx env=examples.own_task:Fetch-v0",
        "algo=qsigma_lambda trace=dutch num_envs=3",
        "algo=actor_critic env=Pendulum-v1",
        "algo=actor_critic optimizer=intentional env=Taxi-v4 num_envs=2",
        "algo=td_lambda trace=dutch target_probs=[0.3,0.7]",
        "algo=nstep_td",
        "algo=lambda_return form=online",
        "algo=qsigma n=12 learning_starts=20 env=examples.own_task:Fetch-v0 net=examples.own_task.FetchNet",
        "algo=lambda_return form=truncated num_envs=2",
    ],
)
def test_taped_and_eager_runs_agree(options, float64):
    taped, eager = (runs.build(f"{options} steps=1000 compile={mode}") for mode in ("false", "eager"))
    assert_close(runs.advance(taped, 80), runs.advance(eager, 80))
    assert [run.learner.machine.backend.mode for run in (taped, eager)] == ["tape", False]
    assert_close(runs.weights(taped), runs.weights(eager))
    assert taped.learner.metrics() == pytest.approx(eager.learner.metrics())


@pytest.mark.parametrize("options", ["algo=qsigma learning_starts=100", "algo=q_lambda"])
def test_a_resumed_taped_run_equals_an_unbroken_one(options, tmp_path):
    options += " steps=1000 checkpoint_every=430 evaluation.times=1 evaluation.episodes=1"
    runs.train(options, tmp_path / "whole")
    runs.crash_and_resume(options, tmp_path / "broken", at=700)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")
