import sys

import numpy as np
import pytest
import torch

from tests import runs
from tests.tasks import SPACES
from torchtrace.cli.layers import CONF
from torchtrace.cli.reading import load_config
from torchtrace.errors import UsageError
from torchtrace.nets.images import ImageFeatures
from torchtrace.spaces import Field

LOTTERY = "env=tests.tasks:Lottery-v0 steps=40 evaluation.times=1 evaluation.episodes=2"
REPLAY = "algo=qsigma learning_starts=10 batch_size=4"
AGENTS = [
    f"{REPLAY} prioritized=true double_q=true target_tau=0.1 target_every=2",
    *("algo=tree_backup online=true", "algo=qsigma_lambda trace=dutch", "algo=actor_critic"),
    *("algo=td_lambda", "algo=nstep_td net=auto"),
]


def check_it_trains(options, folder):
    """The Lottery raises on any action that is masked or out of range, in training or evaluation."""
    before = runs.weights(runs.build(f"{LOTTERY} {options}"))
    run, summary = runs.train(f"{LOTTERY} {options}", folder)
    # Each step pays its action, from 5 to 8.
    _, total, length = np.loadtxt(folder / "episodes.csv", delimiter=",", skiprows=1, ndmin=2).T
    assert ((5 * length <= total) & (total <= 8 * length)).all()
    assert summary["steps"] >= 40
    assert runs.weights(run).isfinite().all()
    assert not torch.equal(runs.weights(run), before)
    return run


@pytest.mark.parametrize("agent", ["algo=dqn learning_starts=10", "algo=q_lambda", "algo=actor_critic"])
def test_the_best_allowed_action_is_learned(agent, tmp_path):
    """With γ = 0, the values are the rewards. A random policy takes the best action in half the steps."""
    policy = runs.train(f"{LOTTERY} {agent} +env_kwargs.space=scalar gamma=0 steps=1500", tmp_path)[
        0
    ].policy()
    starts = [policy.make_env().reset(seed=seed) for seed in range(100)]
    best = [policy(obs, info) == 5 + info["action_mask"].nonzero()[0].max() for obs, info in starts]
    assert np.mean(best) > 0.85


@pytest.mark.parametrize("agent", [REPLAY, "algo=q_lambda"])
@pytest.mark.parametrize("space", SPACES)
def test_every_kind_of_observation(space, agent, tmp_path):
    check_it_trains(f"{agent} +env_kwargs.space={space}", tmp_path)


@pytest.mark.parametrize("envs", ["", "num_envs=3"])
@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_takes_nested_observations_masks_and_vector_envs(agent, envs, tmp_path):
    check_it_trains(f"{agent} {envs}", tmp_path)


def test_async_equals_sync(tmp_path):
    modes = ("sync", "async")
    done = [check_it_trains(f"{REPLAY} num_envs=2 vectorization={m}", tmp_path / m) for m in modes]
    assert torch.equal(*map(runs.weights, done))


def test_reset_steps_touch_no_buffer_or_trace():
    corridor = "env=tests.tasks:Corridor-v0 +env_kwargs.length=2 num_envs=2 compile=false"
    replay, streaming = runs.start(f"{corridor} algo=qsigma"), runs.start(f"{corridor} algo=sarsa_lambda")
    for run in (replay, streaming):
        run.advance(8)
        before = runs.weights(run)
        run.envs.step(run.learner.actions)
        run.learner.step()
        assert run.envs.timestep.first.all()
        assert run.envs.steps == run.learner.state.steps == 8
        assert run.envs.episodes == [(step, (2, 2, {})) for step in (4, 4, 8, 8)]
        assert torch.equal(runs.weights(run), before)
    assert runs.state(replay).ring.added == 8
    assert streaming.learner.metrics()["traces/trace_norm"] == 0


def test_evaluation_leaves_training_untouched_and_ends_without_a_time_limit(tmp_path):
    options = "algo=q_lambda env=CliffWalking-v1 steps=120 evaluation.max_steps=15 evaluation.episodes=2"
    done = [runs.train(f"{options} evaluation.times={times}", tmp_path / str(times)) for times in (1, 7)]
    assert torch.equal(*(runs.weights(run) for run, _ in done))
    assert -1500 <= done[0][1]["eval_return"] <= -13


def test_wrappers_shape_learning_but_not_the_logged_return(tmp_path):
    clip, stack = "gymnasium.wrappers.ClipReward", "gymnasium.wrappers.FrameStackObservation"
    wrappers = f"wrappers=[{{_target_:{stack},stack_size:3}},{{_target_:{clip},max_reward:0.5}}]"
    run, _ = runs.train(f"{REPLAY} steps=100 {wrappers}", tmp_path)
    assert runs.state(run).ring.frames[0].shape[1:] == (4,)
    assert (runs.state(run).ring.columns["reward"][:100] == 0.5).all()
    _, total, length = np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1, ndmin=2).T
    assert total.tolist() == length.tolist()


def test_the_users_own_environment_and_network(tmp_path):
    own = "env=examples.own_task:Fetch-v0 net._target_=examples.own_task.FetchNet +net.width=96"
    run, summary = runs.train(f"{own} learning_starts=200 steps=4000 evaluation.times=1", tmp_path)
    assert run.policy().model.network.body[0].out_features == 96
    assert summary["eval_return"] >= 0.7


@pytest.mark.parametrize("size", [6, 40])
def test_images_give_the_same_features_with_channels_first_or_last(size):
    image, features = torch.rand(2, size, size + 1, 3), []
    for layout in (image, image.movedim(-1, 1)):
        torch.manual_seed(0)
        features.append(ImageFeatures(Field(*[np.zeros(layout.shape[1:])] * 2), layer_norm=True)(layout))
    torch.testing.assert_close(*features)


@pytest.mark.parametrize("count", [1, 2])
def test_the_small_image_layer_is_a_convolution(count):
    image = torch.rand(count, 4, 10, 10)
    features = ImageFeatures(Field(*[np.zeros((4, 10, 10))] * 2), layer_norm=False)
    layer = features.layers[1]
    expected = torch.conv2d(image, layer.weight.view(16, 3, 3, 4).movedim(-1, 1), layer.bias).relu()
    torch.testing.assert_close(features(image), expected.movedim(1, -1).flatten(1))


@pytest.mark.parametrize(("size", "axis"), [(6, -1), (40, 1)])
def test_pixel_norm_standardises_the_filters_at_each_place(size, axis):
    features = ImageFeatures(Field(*[np.zeros((size, size, 3))] * 2), layer_norm=True, pixel_norm=True)
    image = torch.rand(2, size, size, 3)
    filtered = features.layers[:2](image)
    variance, mean = torch.var_mean(filtered, axis, correction=0, keepdim=True)
    torch.testing.assert_close(
        features.layers[:4](image), ((filtered - mean) / (variance + 1e-5).sqrt()).relu()
    )
    assert features(image).shape == (2, features.size)


@pytest.mark.parametrize("options", ["", "preset=minatar net=mlp", "preset=minatar net.layer_norm=false"])
def test_pixel_norm_is_refused_where_it_has_no_effect(options):
    with pytest.raises(UsageError, match=r"net\.pixel_norm: has no effect"):
        runs.build(f"{options} net.pixel_norm=true")


@pytest.mark.parametrize(
    ("preset", "module", "package"), [("minatar", "minatar.gym", "minatar"), ("atari", "ale_py", "ale-py")]
)
def test_a_missing_extra_is_named(preset, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"pip install {package}$"):
        runs.build(f"preset={preset}")


@pytest.mark.parametrize("preset", sorted(file.stem for file in CONF.glob("preset/*.yaml")))
@pytest.mark.parametrize("algo", ["qsigma", "q_lambda", "actor_critic"])
def test_presets_compose_and_yield_to_the_command_line(preset, algo):
    algo = "actor_critic" if preset == "mujoco" else algo  # its actions are continuous
    assert (
        load_config(f"preset={preset}", f"algo={algo}", "steps=7", "lr=0.5").flat().items()
        >= {"steps": 7, "lr": 0.5}.items()
    )


def test_an_unusable_space_names_usable_ones():
    with pytest.raises(UsageError, match=r"Text observations.*Box, Discrete"):
        runs.build(f"{LOTTERY} +env_kwargs.space=text")


def test_tiles_span_the_range_of_pixels():
    space = "+env_kwargs.space=byte"
    model = runs.build(f"{LOTTERY} {space} algo=q_lambda net=tiles").policy().model
    features = model.network[0](model.preprocess(torch.tensor([[0], [128], [255]], dtype=torch.uint8)))
    assert torch.equal(features @ features.T, 8 * torch.eye(3))


def test_a_lazy_network(tmp_path):
    check_it_trains(
        f"{REPLAY} +env_kwargs.space=multi_binary net._target_=torch.nn.LazyLinear +net.out_features=4",
        tmp_path,
    )
