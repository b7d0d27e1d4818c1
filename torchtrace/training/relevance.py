"""Which options mean something to a config's algorithm.

Every key exists in every config, so that one sweep can cross algorithms. An option that would do
nothing is found here, and refused rather than ignored.
"""

from typing import Any

from torchtrace.errors import UsageError
from torchtrace.training.config import Config

CIRCUMSTANCES = (
    *("device", "buffer_device", "threads", "compile", "vectorization"),
    *("log_every", "checkpoint_every", "evaluation.times"),
)
_PRIORITIES = ("priority_exponent", "weight_exponent")
_SAMPLING = (
    *("batch_size", "update_every", "buffer_size", "learning_starts"),
    *("target_every", "target_tau", "double_q", "prioritized", *_PRIORITIES),
)
_ACTION_VALUES = ("epsilon", "target_policy", "target_epsilon", "temperature")
_LAYERS = ("net.layer_norm", "net.sparsity")
_TILES = ("net.tilings", "net.tiles", "net.low", "net.high")


def uses_n(config: Config) -> bool:
    return (
        config.agent == "replay"
        or config.method == "n_step_return"
        or (config.method, config.form) == ("lambda_return", "truncated")
    )


def redoes_updates(config: Config) -> bool:
    """Whether it is the online λ-return, which makes its episode's updates again at every step."""
    return config.method == "lambda_return" and config.form == "online"


def uses_traces(config: Config) -> bool:
    return config.agent in ("streaming", "actor_critic") or config.method == "td_lambda"


def ignored_options(config: Config) -> dict[str, str]:
    """Map each key that has no effect to the setting that makes it so."""
    agent, method, net = config.agent, config.method, config.net
    algo, policy = f"algo={config.algo}", f"target_policy={config.target_policy}"
    waits = config.n is None if uses_n(config) else not uses_traces(config)
    rules = [
        (
            agent != "replay",
            (*_SAMPLING, "online", "max_grad_norm", "importance_sampling", "buffer_device"),
            algo,
        ),
        (config.online, _SAMPLING, "online=true"),
        (not config.prioritized, _PRIORITIES, "prioritized=false"),
        (not uses_n(config), ("n",), f"form={config.form}" if method == "lambda_return" else algo),
        (not waits, ("max_episode_length",), f"n={config.n}" if uses_n(config) else algo),
        (not uses_traces(config), ("trace",), algo),
        (method == "n_step_return", ("lam",), algo),
        (method != "q_sigma", ("sigma", "sigma_final", "rho_max"), algo),
        (method not in ("q_sigma", "lambda_return"), ("form",), algo),
        (method not in ("sarsa", "expected_sarsa"), ("importance_sampling",), algo),
        (agent not in ("replay", "streaming"), _ACTION_VALUES, algo),
        (method in ("watkins", "peng"), _ACTION_VALUES[1:], algo),
        (config.target_policy != "epsilon_greedy", ("target_epsilon",), policy),
        (config.target_policy != "softmax", ("temperature",), policy),
        (agent != "actor_critic", ("actor_lr", "entropy"), algo),
        (config.num_envs == 1, ("vectorization",), "num_envs=1"),
        (agent != "prediction", ("behaviour_probs", "target_probs"), algo),
        (agent == "prediction", ("normalize.rewards",), algo),
        (net.target is not None, (*_LAYERS, *_TILES), "net._target_"),
        (net.kind in ("linear", "tiles"), (*_LAYERS, "net.hidden"), f"net={net.kind}"),
        (net.kind != "tiles", _TILES, f"net={net.kind}"),
        (net.kind == "tiles", ("normalize.observations",), "net=tiles"),
    ]
    ignored: dict[str, str] = {}
    for applies, keys, cause in reversed(rules):
        if applies:
            ignored |= dict.fromkeys(keys, cause)
    return {
        key: ignored[name] for key in config.flat() for name in (key, key.split(".")[0]) if name in ignored
    }


def effective_options(config: Config) -> dict[str, object]:
    ignored = ignored_options(config)
    return {key: value for key, value in config.flat().items() if key not in ignored}


def identity(config: Config) -> dict[str, Any]:
    """The options that make an experiment what it is: not its seed, nor where and how it is carried out."""
    incidental = ("seed", "out", *CIRCUMSTANCES)
    return {key: value for key, value in effective_options(config).items() if key not in incidental}


def refuse_changes(saved: Config, given: Config, *, extend: bool = True, place: object = "the run") -> None:
    """A run may go on for more steps, or under other circumstances, but as the same experiment."""
    before, after = ({**identity(config), "seed": config.seed} for config in (saved, given))
    for key in {**before, **after}:
        if before.get(key) != after.get(key) and not (extend and key == "steps"):
            raise UsageError(f"{key}: {place} was started with {before.get(key)!r}, not {after.get(key)!r}")
