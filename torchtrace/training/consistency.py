"""Refuses options that are each valid, but wrong together."""

from torchtrace.errors import UsageError
from torchtrace.training.config import Config
from torchtrace.training.relevance import ignored_options, redoes_updates

_FORMS = {"q_sigma": ("control_variate", "sampled"), "lambda_return": ("offline", "truncated", "online")}


def check_consistency(config: Config) -> None:
    for key in {"lr", "gamma", "lam", "trace", "streams"} & (config.optimizer.model_extra or {}).keys():
        raise UsageError(f"optimizer.{key}: set {'num_envs' if key == 'streams' else key}= instead")
    forms = _FORMS.get(config.method)
    if forms and config.form not in forms:
        raise UsageError(f"form: algo={config.algo} takes {', '.join(forms)}; got {config.form!r}")
    if redoes_updates(config) and config.num_envs > 1:
        raise UsageError("num_envs: the online λ-return rewinds the weights, so it follows one environment")
    if "target_policy" not in ignored_options(config) and not _is_covered(config):
        raise UsageError(
            "epsilon: the behaviour policy must cover the target policy, but at ε = 0 it never takes "
            "some actions that the target policy does; keep epsilon.start and epsilon.end above 0"
        )


def _is_covered(config: Config) -> bool:
    if min(config.epsilon.start, config.epsilon.end) > 0:
        return True
    policy = config.target_policy
    explores = policy == "softmax" or (policy == "epsilon_greedy" and config.target_epsilon > 0)
    has_ratios = config.method in ("q_sigma", "retrace") or config.importance_sampling
    # Stored steps were greedy for an earlier network, so they need not cover even a greedy policy.
    return not explores and not (has_ratios and config.agent == "replay")
