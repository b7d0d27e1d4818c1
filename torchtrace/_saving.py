"""Turns a state into plain dicts, lists and tensors, which load with ``weights_only=True``, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace._arrays import zeros
from torchtrace._nest import Nest


def to_plain(state: Nest, kept: Nest = None) -> Any:
    """Shares the state's memory. A part with a ``trimmed`` method leaves out its unused rows."""
    kept = state.trimmed() if hasattr(state, "trimmed") else state if kept is None else kept
    if hasattr(state, "_asdict"):
        state, kept = state._asdict(), kept._asdict()
    if isinstance(state, dict):
        return {key: to_plain(value, kept[key]) for key, value in state.items()}
    if isinstance(state, tuple):
        return tuple(map(to_plain, state, kept))
    if not isinstance(state, Tensor | np.ndarray):
        return state
    # Through NumPy, since torch.save would write the whole storage of a slice.
    tensor = kept.cpu() if isinstance(kept, Tensor) else torch.from_numpy(kept)
    if kept.shape == state.shape:
        return tensor
    return {"rows": len(state), "head": torch.from_numpy(tensor.numpy())}


def from_plain(template: Nest, saved: Any, device: torch.device | None, path: str = "state") -> Nest:
    """A copy of ``saved``, in the types of ``template`` and on its devices. Only row counts may differ."""
    if isinstance(template, Tensor | np.ndarray):
        head = saved["head"] if isinstance(saved, dict) else saved
        if head.shape[1:] != template.shape[1:] or head.ndim != template.ndim:
            raise ValueError(f"{path} was saved with shape {list(head.shape)}, not {list(template.shape)}")
        shape = (saved["rows"], *head.shape[1:]) if isinstance(saved, dict) else head.shape
        place = template.device if isinstance(template, Tensor) else None
        array = zeros(shape, template.dtype, place)
        torch.as_tensor(array)[tuple(map(slice, head.shape))] = head
        return array
    parts = template._asdict() if hasattr(template, "_asdict") else template
    if isinstance(parts, dict) and parts:
        saved = {key: None for key, value in parts.items() if value is None} | saved
        if not parts.keys() <= saved.keys():
            raise ValueError(f"{path} was saved with {sorted(saved)}, not {sorted(parts)}")
        restored = {
            key: from_plain(value, saved[key], device, f"{path}.{key}") for key, value in parts.items()
        }
        return restored if parts is template else type(template)(**restored)
    if isinstance(template, tuple):
        return tuple(from_plain(*pair, device, path) for pair in zip(template, saved, strict=True))
    # The rest, such as a torch optimizer's state, is made only once learning has begun.
    return torch.utils._pytree.tree_map_only(Tensor, lambda leaf: leaf.to(device, copy=True), saved)
