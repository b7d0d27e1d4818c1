"""Notices a change to any Python object that a traced step was built from."""

import pickle
import random
from collections import deque
from collections.abc import Iterable
from operator import getitem, is_
from types import CellType, MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace.runtime.reach import LONGEST, Place, reachable

_SUBSCRIPTED = (dict, MappingProxyType, list, deque)
_PLAIN = (int, float, str, bytes, np.generic)


class Watch:
    def __init__(self, source: object) -> None:
        hooks = torch.nn.modules.module
        self._places = reachable(source, hooks._global_forward_hooks, hooks._global_forward_pre_hooks)
        self._draws = random.getstate(), np.random.get_state()
        self._note()

    def add_gradients(self, tensors: Iterable[Tensor]) -> None:
        self._places += [Place("a weight", tensor, {"grad"}) for tensor in tensors]
        self._note()

    def change(self) -> str | None:
        """The name of something that has changed. Quick when nothing has."""
        try:
            if (
                all(map(is_, map(getitem, self._holders, self._keys), self._values))
                and list(map(len, self._sized)) == self._lengths
                and not any(_difference(place, before) for place, before in self._others)
            ):
                return None
        except LookupError:
            pass
        changed = next(filter(None, map(_difference, self._places, self._before)), None)
        if changed is None:
            self._note()
        return changed

    def undo(self) -> str | None:
        """Put back all that has changed, the global generators included, and name the first."""
        changes = []
        for place, before in zip(self._places, self._before, strict=True):
            if name := _difference(place, before):
                _restore(place, before)
                changes.append(name)
        python, numpy = self._draws
        if random.getstate() != python or pickle.dumps(np.random.get_state()) != pickle.dumps(numpy):
            random.setstate(python)
            np.random.set_state(numpy)
            changes.append("a global random generator")
        # Torch's recurrent layers renew this list of their weights by themselves.
        return next((name for name in changes if "._flat_weight" not in name), None)

    def _note(self) -> None:
        self._before = [_contents(place) for place in self._places]
        noted = list(zip(self._places, self._before, strict=True))
        quick = [(p.holder, contents) for p, contents in noted if isinstance(p.holder, _SUBSCRIPTED)]
        self._others = [(p, contents) for p, contents in noted if not isinstance(p.holder, _SUBSCRIPTED)]
        self._sized = [holder for holder, _ in quick]
        self._lengths = list(map(len, self._sized))
        entries = [(h, k, v) for h, contents in quick for k, v in contents.items() if k is not len]
        self._holders, self._keys, self._values = ([entry[k] for entry in entries] for k in range(3))


def _contents(place: Place) -> dict[Any, Any]:
    holder, names = place.holder, place.names
    if names is not None:
        if isinstance(holder, dict):
            return {name: value for name, value in holder.items() if name in names}
        return {name: getattr(holder, name) for name in names if _has(holder, name)}
    if isinstance(holder, dict | list | deque | set):
        if len(holder) > LONGEST:
            return {len: len(holder)}
        if isinstance(holder, set):
            return dict.fromkeys(holder)
        return dict(holder if isinstance(holder, dict) else enumerate(holder))
    if isinstance(holder, np.ndarray):
        return {"": holder.tobytes()}
    return {"": pickle.dumps(holder.__getstate__())}


def _has(holder: object, name: str) -> bool:
    try:
        return hasattr(holder, name)
    except ValueError:  # an empty cell
        return False


def _difference(place: Place, before: dict[Any, Any]) -> str | None:
    now, missing = _contents(place), object()
    for key in before | now:
        old, new = before.get(key, missing), now.get(key, missing)
        is_method = hasattr(old, "__self__") and old == new
        if not (
            old is new or is_method or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)
        ):
            if key in ("", len) or isinstance(place.holder, CellType):
                return place.label
            return f"{place.label}.{key}".lstrip(".") if place.names else f"{place.label}[{key!r:.40}]"
    return None


def _restore(place: Place, before: dict[Any, Any]) -> None:
    holder, now = place.holder, _contents(place)
    if len in before or len in now:
        while not isinstance(holder, dict | set) and len(holder) > before.get(len, len(before)):
            holder.pop()
    elif isinstance(holder, dict):
        for key in now.keys() - before.keys():
            del holder[key]
        holder.update(before)
    elif place.names is not None:
        for name in now.keys() - before.keys():
            delattr(holder, name)
        for name in [name for name, value in before.items() if now.get(name) is not value]:
            setattr(holder, name, before[name])
    elif isinstance(holder, set):
        holder.clear()
        holder.update(before)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(before.values())
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(before[""], holder.dtype).reshape(holder.shape)
    else:
        holder.__setstate__(pickle.loads(before[""]))
