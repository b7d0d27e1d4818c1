import json
import re

import numpy as np
import pytest

from tests import cues, runs
from torchtrace.errors import UsageError
from torchtrace.training import evaluation
from torchtrace.training.loading import load_policy

QUICK = "algo=q_lambda gamma=0 steps=300 net.hidden=[16] evaluation.times=2 evaluation.episodes=5"


def train(task, options, out):
    return runs.train(f"{QUICK} env=tests.cues:{task}-v0 {options}", out)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("Cue", ""),
        ("VectorCue", "wrappers=[tests.cues.Summed]"),
        ("Cue", "+env_kwargs.scale=1e-9"),
        ("Cue", "+env_kwargs.scale=1e-30 num_envs=2"),
        ("Cue", "+env_kwargs.scale=1e30"),
        ("Cue", "+env_kwargs.offset=1e6"),
        ("Cue", "+env_kwargs.offset=1e12 +env_kwargs.dtype=float64 algo=dqn learning_starts=20"),
        ("Cue", "+env_kwargs.offset=1e9 +env_kwargs.dtype=uint32"),
        ("Cue", "wrappers=[tests.cues.Untidy] num_envs=2"),
        ("Cue", "wrappers=[tests.cues.Untidy] num_envs=2 vectorization=async"),
        ("GlobalCue", ""),
        ("UnseededSharedCue", "evaluation.times=1"),
    ],
)
def test_the_cue_is_learned_and_scored(task, options, tmp_path):
    assert train(task, options, tmp_path)[1]["eval_return"] == 10


def test_an_episode_is_what_the_outermost_wrapper_says_throughout(tmp_path):
    assert train("Lives", "wrappers=[tests.cues.EpisodicLife]", tmp_path)[1]["eval_return"] == 3
    assert set(np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1)[:, 1]) == {3}


@pytest.mark.parametrize("envs", ["", "num_envs=2 vectorization=async"])
@pytest.mark.parametrize(
    ("task", "part", "value", "cause"),
    [
        ("tasks:Corridor", 0, "7", "the observation must be from 0 to 6"),
        ("tasks:Corridor", 0, "1.5", "the observation must be int64"),
        ("cues:Cue", 0, "[0,1]", r"the observation must be float32 of shape \[1\]"),
        ("cues:Cue", 0, "[nan]", "the observation must be finite"),
        ("cues:Cue", 0, "null", "the observation must be float32"),
        ("tasks:Lottery", 0, "{a:1}", "the observation must have the parts"),
        ("cues:Cue", 1, "[1,2]", "the reward must be one finite number"),
        ("cues:Cue", 1, "inf", "the reward must be one finite number"),
        ("cues:Cue", 2, "0.5", "terminated must be true or false"),
        ("cues:Cue", 4, "{action_mask:[1,0]}", "it gives an action_mask, but its first reset gave none"),
        ("tasks:Lottery", 4, "{}", "action_mask is missing"),
        ("tasks:Lottery", 4, "{action_mask:[1]}", "action_mask must have 4 entries"),
        ("tasks:Lottery", 4, "{action_mask:[0,-inf,0,0]}", "action_mask must be 1 for an allowed action"),
    ],
)
def test_what_does_not_fit_its_space_is_refused(task, part, value, cause, envs, tmp_path):
    spoiled = f"wrappers=[{{_target_:tests.cues.Spoiled,part:{part},value:{value}}}]"
    with pytest.raises(UsageError, match=f"^env: {cause}"):
        runs.train(f"{QUICK} env=tests.{task}-v0 {spoiled} {envs}", tmp_path)
    assert re.search(cause, (tmp_path / "error.txt").read_text())


@pytest.mark.parametrize("task", ["SharedCue", "OnlyCue"])
def test_an_environment_that_stands_no_second_instance(task, tmp_path, monkeypatch):
    monkeypatch.setattr(cues.OnlyCue, "made", 0)
    with pytest.raises(UsageError, match=r"use evaluation\.episodes=0$"):
        train(task, "", tmp_path)
    cues.OnlyCue.made = 0
    assert train(task, "evaluation.episodes=0 steps=600", tmp_path)[1]["training_return"] > 9.5


def test_environments_that_share_a_simulator_need_a_process_each():
    with pytest.raises(UsageError, match="vectorization=async"):
        runs.build(f"{QUICK} env=tests.cues:SharedCue-v0 num_envs=2 evaluation.episodes=0")


@pytest.mark.parametrize(
    ("options", "score", "cut"),
    [
        ("+env_kwargs.max_episode_steps=700", 700, 0),
        ("+env_kwargs.limit=120", 120, 0),
        ("", 100, 2),
        ("+env_kwargs.limit=120 evaluation.max_steps=30", 30, 2),
    ],
)
def test_evaluation_follows_the_environments_own_limit_and_counts_its_cuts(
    options, score, cut, tmp_path, monkeypatch
):
    monkeypatch.setattr(evaluation, "_USUAL_CUT", 100)
    monkeypatch.setattr(evaluation, "_LATEST_CUT", 500)
    train("Long", f"{options} steps=5 evaluation.times=1 evaluation.episodes=2", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["eval_return"], summary["cut_episodes"]) == (score, cut)
    assert ("2 of the episodes were cut" in evaluation.Score.in_summary(summary).caveat) == bool(cut)


def test_workers_draw_different_numbers_from_the_global_generator_and_resume_them(tmp_path):
    options = f"{QUICK} env=tests.cues:GlobalCue-v0 num_envs=4 vectorization=async checkpoint_every=70"
    run, bits = runs.start(options), []
    for steps in range(0, 120, 4):
        run.advance(steps)
        bits.append(run.envs.timestep.obs[:, 0].tolist())
    run.envs.close()
    assert len(set(zip(*bits, strict=True))) == 4
    runs.train(options, tmp_path / "whole")
    runs.crash_and_resume(options, tmp_path / "broken", at=100)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("seed", [0, 2**40])
def test_seeds_stay_below_two_to_the_32(seed, tmp_path):
    train("LegacyCue", f"seed={seed}", tmp_path)
    assert runs.resume(tmp_path, steps=400)[1]["eval_return"] == 10


def test_a_key_that_no_network_takes_is_named_with_a_wrapper_that_works(tmp_path):
    with pytest.raises(UsageError, match="under the key 'mission'") as refusal:
        train("Mission", "", tmp_path)
    assert train("Mission", str(refusal.value).split("'")[-2], tmp_path)[1]["eval_return"] == 10


def test_a_tuple_may_arrive_as_a_list(tmp_path):
    runs.train(f"{QUICK} env=tests.tasks:Lottery-v0 steps=5", tmp_path)
    policy = load_policy(tmp_path)
    obs, info = policy.make_env().reset(seed=0)
    assert policy({**obs, "z": list(obs["z"])}, info) == policy(obs, info)


def test_log_info_logs_the_entries_of_each_last_info(tmp_path, caplog):
    train("Cue", "log_info=[is_success,typo]", tmp_path)
    logged = [(step, value) for tag, step, value in runs.curves(tmp_path) if tag == "info/is_success"]
    assert [step for step, _ in logged] == list(range(10, 301, 10))
    assert np.mean([value for _, value in logged[-10:]]) >= 0.9
    assert "no episode ended with typo" in caplog.text
