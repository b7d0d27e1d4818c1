"""Checks a saved optimizer state, which ``torch.optim.Optimizer`` would load whatever it held."""

from typing import Any

from torch import Tensor


def checked_state(optimizer: Any, saved: dict[str, Any]) -> dict[Any, dict[str, Tensor]]:
    """Return a copy of the saved state, keyed by the optimizer's own parameters."""
    rule = type(optimizer).__name__
    groups = saved["param_groups"]
    if saved.get("rule", rule) != rule or any(optimizer.defaults.keys() - group.keys() for group in groups):
        raise ValueError(f"this state was saved by {saved.get('rule', 'another optimizer')}, not by {rule}")
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in optimizer.param_groups]:
        raise ValueError("the saved state has different parameter groups from this optimizer")

    indices = [index for group in groups for index in group["params"]]
    params = dict(zip(indices, (p for g in optimizer.param_groups for p in g["params"]), strict=True))
    streams = () if optimizer.streams is None else (optimizer.streams,)
    state: dict[Any, dict[str, Tensor]] = {}
    for key, entry in saved["state"].items():
        state[params[key]] = {name: tensor.clone() for name, tensor in entry.items()}
        wanted = [*streams, *params[key].shape]
        for name in optimizer.weight_state:
            found = list(entry[name].shape) if name in entry else None
            if found != wanted:
                raise ValueError(
                    f"the saved {name} of parameter {key} has shape {found}, expected {wanted} "
                    f"(streams={optimizer.streams})"
                )
    return state
