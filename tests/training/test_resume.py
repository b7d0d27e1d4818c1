import errno
import os
import random
import zipfile

import numpy as np
import pytest
import torch

from tests import runs
from torchtrace._signals import Stopped
from torchtrace.errors import DivergedError, UsageError
from torchtrace.training import checkpoint
from torchtrace.training.folder import RunFolder
from torchtrace.training.loading import load_policy

SHORT = "steps=120 checkpoint_every=37 log_every=10 evaluation.times=2 evaluation.episodes=2"
FRAGILE = "wrappers=[tests.tasks.Fragile]"
REPLAY = "algo=qsigma learning_starts=20 batch_size=8 buffer_size=50"
AGENTS = [
    f"{REPLAY} sigma_final=0 {FRAGILE}",
    f"{REPLAY} prioritized=true num_envs=3 env=tests.tasks:Lottery-v0",
    f"{REPLAY} num_envs=2 vectorization=async env=tests.tasks:Corridor-v0",
    f"{REPLAY} n=inf wrappers=[{{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}}]",
    f"{REPLAY} net=gru prioritized=true env=tests.tasks:Lottery-v0 env_kwargs.space=float64",
    "algo=sarsa online=true",
    "algo=pqn num_envs=3 rollout=5 batch_size=10 epochs=2 net=tests.parts.LSTM",
    "algo=actor_critic net=rtu feedback=true",
    "algo=qrc_lambda centering=true env=torchtrace/AccessControl-v0 evaluation.max_steps=9",
    "algo=emphatic_td net=rtu env_kwargs.states=5",
    "algo=sarsa_lambda trace=dutch",
    "algo=q_lambda optimizer=intentional num_envs=3 env=tests.tasks:Lottery-v0",
    "algo=actor_critic env=Pendulum-v1 +env_kwargs.max_episode_steps=25",
    *(
        f"algo={name} +env_kwargs.states=5"
        for name in ("td_lambda trace=dutch", "nstep_td", "lambda_return", "lambda_return form=online")
    ),
]


@pytest.mark.parametrize("options", AGENTS)
def test_a_resumed_run_equals_an_unbroken_one(options, tmp_path):
    runs.train(f"{options} {SHORT}", tmp_path / "whole")
    runs.crash_and_resume(
        f"{options} {SHORT}", tmp_path / "broken", at=random.Random(options).randint(38, 119)
    )
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_crash_before_the_first_checkpoint_starts_over(tmp_path):
    runs.train(f"{REPLAY} {SHORT}", tmp_path / "whole")
    runs.crash_and_resume(f"{REPLAY} {SHORT}", tmp_path / "broken", at=35)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR2"])
def test_a_signal_saves_and_stops_and_the_schedule_resumes(name, tmp_path, monkeypatch):
    options = f"algo=sarsa_lambda {FRAGILE} {SHORT} steps=100 epsilon.end=0 epsilon.fraction=1"
    runs.train(options, tmp_path / "whole")
    monkeypatch.setenv("STOP_WITH", name)
    monkeypatch.setenv("STOP_AT", "50")
    with pytest.raises(Stopped, match="saved at step 50"):
        runs.train(f"{options} evaluation.max_steps=40", tmp_path / "probe")
    assert runs.saved_state(tmp_path / "probe")["steps"] == 50
    assert torch.equal(
        runs.weights(runs.resume(tmp_path / "probe")[0]), runs.weights(runs.resume(tmp_path / "whole")[0])
    )


def test_steps_extends_a_run_which_goes_on_learning(tmp_path):
    before = runs.weights(runs.train(f"{REPLAY} {SHORT}", tmp_path)[0])
    run, summary = runs.resume(tmp_path, steps=200)
    assert summary["steps"] == RunFolder(tmp_path).load_config().steps == 200
    assert not torch.equal(runs.weights(run), before)
    assert [step for tag, step, _ in runs.curves(tmp_path) if tag == "charts/epsilon"] == list(
        range(10, 201, 10)
    )
    with pytest.raises(UsageError, match="already made 200"):
        runs.resume(tmp_path, steps=150)


def test_no_window_or_trace_crosses_the_seam_of_an_unsaveable_environment(tmp_path):
    options = "env=tests.tasks:Unsaveable-v0 steps=3 net=linear gamma=0.5 lam=1 lr=0.5 lr_final=1"
    for name, algo in [
        ("trace", "q_lambda optimizer=td_lambda"),
        ("online", "sarsa online=true optimizer=sgd n=9"),
    ]:
        runs.train(f"algo={algo} {options}", tmp_path / name)
    assert not list(tmp_path.glob("*/environment*"))
    traced = runs.resume(tmp_path / "trace", steps=4)[0]
    assert traced.learner.metrics()["traces/trace_norm"] == 1
    online = runs.resume(tmp_path / "online", steps=4)[0]
    assert runs.values(online, torch.arange(3)).sum(-1).tolist() == [0.875, 0.75, 0.5]


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_full_disk_leaves_the_last_checkpoint_usable(failing_write, tmp_path, monkeypatch):
    runs.train(f"{REPLAY} {SHORT}", tmp_path / "whole")
    save, calls = checkpoint.save, []

    def save_on_a_full_disk(*arguments):
        def fsync(_):
            calls.append(None)
            if len(calls) == failing_write:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            if (arguments[0] / "checkpoint.pt").exists():
                patch.setattr(os, "fsync", fsync)
            save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save", save_on_a_full_disk)
        with pytest.raises(OSError, match="No space left"):
            runs.train(f"{REPLAY} {SHORT}", tmp_path / "broken")
    runs.resume(tmp_path / "broken")
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert len(list((tmp_path / "broken").glob("environment*"))) == 1


@pytest.mark.parametrize(
    "options", ["algo=sarsa_lambda optimizer=td_lambda", "algo=qsigma optimizer=sgd learning_starts=12"]
)
def test_a_diverging_run_stops_with_its_cause_and_keeps_a_good_checkpoint(options, tmp_path):
    with pytest.raises(DivergedError, match=r"by step \d+\. Most likely lr=50"):
        runs.train(f"{options} env=Acrobot-v1 net=linear lr=50 steps=900 checkpoint_every=1", tmp_path)
    assert all(weight.isfinite().all() for weight in load_policy(tmp_path).model.parameters())
    assert "diverged" in (tmp_path / "error.txt").read_text()


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_bad_checkpoints_are_refused_and_never_run(tmp_path):
    runs.train(f"{REPLAY} {SHORT}", tmp_path)
    file = tmp_path / "checkpoint.pt"
    good, state = file.read_bytes(), torch.load(file)
    with zipfile.ZipFile(file) as archive:
        middle = (
            good.index(archive.read(max(archive.namelist(), key=lambda n: archive.getinfo(n).file_size))) + 99
        )
    for spoil, cause in [
        (lambda: file.write_bytes(good[:1000]), "damaged"),
        (
            lambda: file.write_bytes(good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]),
            "checksum",
        ),
        (lambda: torch.save({**state, "format": 99}, file), "newer torchtrace"),
        (lambda: torch.save({**state, "extra": Payload(tmp_path / "ran")}, file), "more than data"),
    ]:
        spoil()
        for open_it in (load_policy, runs.resume):
            with pytest.raises(UsageError, match=cause):
                open_it(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "summary.json").exists()


def test_a_loaded_policy_acts_as_the_trained_one_without_the_pickled_environment(tmp_path):
    run, _ = runs.train(f"{REPLAY} {SHORT} env=tests.tasks:Lottery-v0", tmp_path)
    next(tmp_path.glob("environment*")).unlink()
    policy = load_policy(tmp_path)
    np.testing.assert_array_equal(
        policy.values(run.envs.timestep.obs), run.policy().values(run.envs.timestep.obs)
    )
    starts = [policy.make_env().reset(seed=seed) for seed in range(20)]
    assert [policy(*start) for start in starts] == [run.policy()(*start) for start in starts]
    with pytest.raises(UsageError, match="missing or damaged"):
        runs.resume(tmp_path, steps=200)


def test_a_folder_in_use_is_refused(tmp_path):
    runs.train(f"{REPLAY} {SHORT}", tmp_path)
    with RunFolder(tmp_path).locked(), pytest.raises(UsageError, match="still going"):
        runs.resume(tmp_path, steps=200)


@pytest.mark.parametrize("lost", ["checkpoint.pt", "episodes.csv"])
def test_resuming_a_folder_with_a_missing_file_destroys_nothing(lost, tmp_path):
    runs.train(f"{REPLAY} {SHORT}", tmp_path)
    (tmp_path / lost).unlink()
    before = {file: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    with pytest.raises(UsageError, match=lost):
        runs.resume(tmp_path, steps=200)
    assert {file: file.read_bytes() for file in tmp_path.glob("[!.]*")} == before


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_async_workers_outlive_a_stop_signal(name, tmp_path, monkeypatch):
    monkeypatch.setenv("STOP_WITH", name)
    monkeypatch.setenv("STOP_AT", "15")
    options = f"{FRAGILE} {SHORT} num_envs=2 vectorization=async evaluation.max_steps=9"
    assert runs.train(options, tmp_path)[1]["steps"] >= 120
