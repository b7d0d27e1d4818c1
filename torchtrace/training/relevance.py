"""Which options mean something to a config's algorithm.

Every key exists in every config, so that one sweep can cross algorithms. An option that would do
nothing is found here, and refused rather than ignored.
"""

from torchtrace.training.config import Config

_REPLAY = (
    *("n", "max_grad_norm", "batch_size", "update_every", "buffer_size"),
    *("learning_starts", "target_every", "target_tau", "double_q"),
)


def ignored_options(config: Config) -> dict[str, str]:
    """Map each key that has no effect to the setting that makes it so."""
    algo = f"algo={config.algo}"
    rules = [
        (config.agent != "replay", _REPLAY, algo),
        (config.agent == "replay", ("trace",), algo),
        (config.method != "q_sigma", ("sigma", "form", "rho_max"), algo),
        (config.net.target is not None, ("net.layer_norm", "net.sparsity"), "net._target_"),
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
