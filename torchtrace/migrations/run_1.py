"""Run folders in format 1, where every config had every key, and each agent saved its parts by name."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from torchtrace._nest import leaves, map_leaves, with_leaves
from torchtrace.migrations.buffer_1 import OldRing, priority_tree

Plain = dict[str, Any]

_ERRORS = ("losses/td_loss", "losses/td_error", "losses/q_values")
_BACKUPS = tuple(
    f"traces/{name}" for name in ("backup_length", "cut_share", "importance_ratio", "importance_ratio_square")
)


def upgrade_config(old: Plain) -> Plain:
    new = {key: value for key, value in old.items() if key != "out"}
    if old.get("evaluation", {}).get("max_steps") == 10_000:  # the default, which now follows the environment
        new["evaluation"] = old["evaluation"] | {"max_steps": None}
    # A misspelt method was not refused.
    if old.get("agent") == "actor_critic":
        new["method"] = "actor_critic"
    elif old.get("agent") == "prediction" and old["method"] not in (
        "td_lambda",
        "n_step_return",
        "lambda_return",
    ):
        new |= {"method": "lambda_return", "form": "offline"}
    return new


def upgrade(saved: Plain) -> Plain:
    config, old = upgrade_config(saved["config"]), saved["agent"]
    entries = {key: value for key, value in old["model"].items() if key.startswith("network.")}
    entries |= {f"critic.{key}": value for key, value in old.get("critic", {}).items()}
    weights = {key: value for key, value in entries.items() if not key.endswith("_extra_state")}
    if config["agent"] == "replay":
        agent = _online_control(old, config) if config["online"] else _replay(old)
    elif "backlog" in old:
        agent = _forward_prediction(old, config, weights)
    elif config["agent"] == "actor_critic":
        agent = dict(zip(("obs", "action", "mask"), (*old["last"], None), strict=False))
        agent |= {f"{name}_traces": _traces(old[f"{name}_optimizer"]) for name in ("actor", "critic")}
    else:
        names = (
            ("action", "carry", "backup_length")
            if config["agent"] == "streaming"
            else ("ratio", "carry", "value")
        )
        agent = dict(zip(("obs", *names), old["last"], strict=True)) | {"traces": _traces(old["optimizer"])}

    parts, scale = range(len(leaves(old.get("last", old.get("latest"))[0]))), old.get("reward_scale")
    state = {
        "agent": agent | {"weights": weights},
        "moments": tuple(
            _moments(old["model"], f"preprocess.parts.{index}.moments.", 1e-8) for index in parts
        ),
        "reward_scale": scale
        and {"moments": _moments(scale, "moments.", 0), "discounted": scale["discounted"]},
        "random": torch.tensor(old["generator"]["state"]["state"] % 2**62),
        "steps": torch.tensor(old["steps"]),
        "progress": torch.tensor(old["steps"] / config["steps"]),
        "action": saved["actions"],
        "due": torch.tensor(0),
    }
    tags = (*_ERRORS, *(("losses/entropy",) if "critic" in old else _BACKUPS))[: old["tally"].shape[1]]
    learner = {
        "state": state,
        "metrics": {tags: old["tally"]},
        "extra": {k: entries[k] for k in entries.keys() - weights},
    }
    return saved | {"config": config, "learner": learner, "recent": [], "owes_a_score": False}


def upgrade_environments(saved: tuple[Any, Any, Any]) -> Plain:
    pickles, lengths, ended = saved
    if isinstance(pickles, bytes):
        pickles, lengths, ended = [pickles], [lengths], [ended]
    runners = []
    for data, length, has_ended in zip(pickles, lengths, ended, strict=True):
        env = _Unpickler(io.BytesIO(data)).load()
        meter = env = env.env if isinstance(env, _Restorable) else env
        while type(meter).__name__ != "OwnReturn":
            meter = meter.env
        meter.total = vars(meter).pop("_total", 0.0)
        _upgrade_textbook_task(env.unwrapped)
        runners.append((cloudpickle.dumps(env), meter.total, int(length), bool(has_ended)))
    return {"runners": runners, "generators": []}


def _upgrade_textbook_task(env: Any) -> None:
    """Each kept its state in a form of its own."""
    modules = {kind.__module__ for kind in type(env).__mro__}
    if "torchtrace.envs.random_walk" in modules:
        env.state = np.array(vars(env).pop("_state"))
    elif "torchtrace.envs.mountain_cliff" in modules:
        env.state = np.array(env.state, np.float64)
    elif "torchtrace.envs.windy_gridworld" in modules:
        row, column = vars(env).pop("_cell")
        env.__init__(env.slip)
        env.state = np.array(10 * row + column)


class _Restorable:
    """The wrapper that was around each of several environments."""

    env: Any


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Restorable if module == "torchtrace.envs.saving" else super().find_class(module, name)


def _moments(entries: Plain, prefix: str, epsilon: float) -> Plain | None:
    if f"{prefix}count" not in entries:
        return None
    count, mean, variance = (entries[prefix + name] for name in ("count", "mean", "variance"))
    return {"samples": count, "mean": mean, "deviation": (variance.clamp(min=0) + epsilon).sqrt()}


def _traces(optimizer: Plain) -> Plain:
    entries = dict(optimizer["state"])
    shared = entries.pop("shared")
    in_order = [entries[index] for index in sorted(entries)]
    return shared | {name: tuple(entry[name] for entry in in_order) for name in in_order[0]}


def _descent(optimizer: Plain) -> Plain:
    entries = optimizer["state"]
    return entries and {"each": tuple(entries[index] for index in sorted(entries)), "group": {}}


def _replay(old: Plain) -> Plain:
    (obs, action, mu, _), buffer = old["last"], old["buffer"]
    added, priorities = buffer["ring"]["added"], buffer["priorities"]
    if priorities:
        masses = priorities["masses"].clone()
        masses[torch.arange(priorities["known"], added) % len(masses)] = float(masses.max()) or 1.0
        priorities = priority_tree(masses)
    return {
        "target": {f"network.{key}": value for key, value in old["target"].items()},
        "optimizer": _descent(old["optimizer"]),
        "ring": OldRing(buffer).upgraded(obs),
        "priorities": priorities,
        "action": action,
        "mu": mu,
        **dict.fromkeys(("updated_at", "refreshed_at"), torch.tensor(added)),
    }


def _online_control(old: Plain, config: Plain) -> Plain:
    (obs, action, mu, _), ring = old["last"], OldRing(old["buffer"])

    def step(env: int, number: int) -> Plain:
        slot, columns = number % ring.slots, ring.columns
        after = columns["following"][slot]
        return {
            "obs": with_leaves(obs, ring.observation(ring.previous[slot])),
            "next_obs": with_leaves(obs, ring.observation(slot)),
            **{name: columns[name][slot] for name in ("action", "reward", "terminated")},
            "truncated": torch.tensor(False),
            "next_action": action[env] if after == slot else columns["action"][after],
            "next_mu": mu[env] if after == slot else columns["mu"][after],
            "next_mask": columns["next_mask"][slot] if "next_mask" in columns else None,
        }

    waiting = [[step(env, number) for number in queue] for env, queue in enumerate(old["backlog"]["queues"])]
    queue = _queue(waiting, step(0, old["steps"] - 1), config["n"], config)
    return {"optimizer": _descent(old["optimizer"]), "queue": queue, "obs": obs, "action": action}


def _forward_prediction(old: Plain, config: Plain, weights: Plain) -> Plain:
    def step(inputs: Any, numbers: list[float]) -> Plain:
        reward, value, pi, mu, next_value, terminated = torch.tensor(numbers, dtype=torch.float64)
        fields = dict(reward=reward, value=value, ratio=pi / mu, next_value=next_value, terminated=terminated)
        return fields | {"obs": map_leaves(lambda leaf: leaf[0], inputs), "goal": torch.zeros(2)}

    obs, numbers = old["latest"]
    n = config["n"] if config["method"] == "n_step_return" or config["form"] == "truncated" else None
    waiting = [[step(*entry) for entry in queue] for queue in old["backlog"]["queues"]]
    queue, start = _queue(waiting, step(obs, [1.0] * 6), n, config), None
    if "episode_start" in old:
        queue |= {"learned": queue["stored"], "ready": queue["stored"]}
        start = _episode_start(list(old["episode_start"]), weights, old["optimizer"]["state"])
    last = {"obs": obs, "value": numbers[:, 0], "ratio": numbers[:, 1] / numbers[:, 2]}
    return last | {
        "rule": _traces(old["optimizer"]),
        "queue": queue,
        "planned": queue["ready"],
        "episode_start": start,
    }


def _episode_start(tensors: list[Tensor], weights: Plain, entries: Plain) -> tuple[Plain, Plain]:
    """They were the parameters, without any buffers between them, and then the rule's floats."""
    weights = {k: tensors.pop(0) if held.shape == tensors[0].shape else held for k, held in weights.items()}
    entries = {
        key: {name: tensors.pop(0) if held.is_floating_point() else held for name, held in entry.items()}
        for key, entry in entries.items()
    }
    return weights, _traces({"state": entries})


def _queue(waiting: list[list[Plain]], filler: Plain, n: int | None, config: Plain) -> Plain:
    stored = torch.tensor([len(queue) for queue in waiting])
    rows = [
        queue[t] if t < len(queue) else filler for t in range(max(int(stored.max()), 1)) for queue in waiting
    ]
    size = (n or config["max_episode_length"] + 1) * len(waiting)
    steps = map_leaves(lambda *row: {"rows": size, "head": torch.stack(row)}, *rows)
    ready = (stored - (n - 1)).clamp(min=0) if n else 0 * stored
    return {"steps": steps, "learned": 0 * stored, "ready": ready, "stored": stored}
