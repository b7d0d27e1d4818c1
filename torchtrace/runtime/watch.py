"""Notices a change to any Python object that a traced step was built from."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable
from operator import getitem, is_
from types import CellType, MappingProxyType, MethodType
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from torchtrace.runtime.reach import LONGEST, Place, reachable

_SUBSCRIPTED = (dict, MappingProxyType, list, deque)
_PLAIN = (int, float, str, bytes, np.generic, MethodType)


class _Every:
    def __contains__(self, name: object) -> bool:
        return True


class _Unusable:
    unwatched = True

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the step uses this")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __format__ = __getattribute__ = _refuse


class Watch:
    def __init__(self, source: object) -> None:
        hooks = torch.nn.modules.module
        self._places = reachable(source, hooks._global_forward_hooks, hooks._global_forward_pre_hooks)
        self._ignored: set[tuple[int, Any]] = set()
        # While tracing, nothing but the step runs, so any name that it sets counts.
        self._wholes = [
            place._replace(names=_Every())
            if isinstance(place.holder, dict) and place.names is not None
            else place
            for place in self._places
        ]
        self._wholes_before = list(map(_contents, self._wholes))
        # A full queue drops an entry for each that it gains, so its ends cannot put it back.
        self._queues = [(p.holder, p.holder.copy()) for p in self._places if isinstance(p.holder, deque)]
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
                and not any(self._changed_keys(place, before) for place, before in self._others)
            ):
                return None
        except LookupError:
            pass
        if changes := self._changes():
            return _name(*changes[0])
        self._note()
        return None

    def contents(self) -> list[dict[Any, Any]]:
        """What each place held when it was last looked at."""
        return self._before

    def dismiss(self, traces_alike: Callable[[], bool]) -> bool:
        """Stop watching what has changed, if the step does not use it after all.

        A name can match by chance. The test is to trace the step with something unusable in its place.
        """
        changes = self._changes()
        now = {id(place): _contents(place) for place, _ in changes}
        before = dict(zip(map(id, self._places), self._before, strict=True))
        for place, key in changes:
            # ``is None`` asks nothing of a value.
            is_optional = before[id(place)].get(key) is None or now[id(place)].get(key) is None
            if is_optional or key is len or not isinstance(place.holder, dict | CellType):
                return False
        try:
            for place, key in changes:
                _restore(place, _contents(place) | {key: _Unusable()})
            is_alike = traces_alike()
        except Exception:
            is_alike = False
        finally:
            for place, _ in changes:
                _restore(place, now[id(place)])
        if is_alike:
            self._ignored |= {(id(place.holder), key) for place, key in changes}
            self._note()
        return is_alike

    def undo(self) -> str | None:
        """Put back all that has changed, the global generators included, and name the first."""
        changes = []
        for place, before in zip(self._wholes, self._wholes_before, strict=True):
            if keys := _differences(place, before):
                _restore(place, before)
                changes += [_name(place, key) for key in keys]
        for queue, entries in self._queues if changes else ():
            queue.clear()
            queue.extend(entries)
        self._wholes, self._wholes_before, self._queues = [], [], []
        python, numpy = self._draws
        if random.getstate() != python or pickle.dumps(np.random.get_state()) != pickle.dumps(numpy):
            random.setstate(python)
            np.random.set_state(numpy)
            changes.append("a global random generator")
        # Torch's recurrent layers renew this list of their weights by themselves.
        return next((name for name in changes if "._flat_weight" not in name), None)

    def _changes(self) -> list[tuple[Place, Any]]:
        pairs = zip(self._places, self._before, strict=True)
        return [(place, key) for place, before in pairs for key in self._changed_keys(place, before)]

    def _changed_keys(self, place: Place, before: dict[Any, Any]) -> list[Any]:
        return [key for key in _differences(place, before) if (id(place.holder), key) not in self._ignored]

    def _note(self) -> None:
        self._before = [_contents(place) for place in self._places]
        noted = list(zip(self._places, self._before, strict=True))
        quick = [(p.holder, contents) for p, contents in noted if isinstance(p.holder, _SUBSCRIPTED)]
        self._others = [(p, contents) for p, contents in noted if not isinstance(p.holder, _SUBSCRIPTED)]
        self._sized = [holder for holder, _ in quick]
        self._lengths = list(map(len, self._sized))
        entries = [
            (h, k, v)
            for h, contents in quick
            for k, v in contents.items()
            if k is not len and (id(h), k) not in self._ignored
        ]
        self._holders, self._keys, self._values = ([entry[k] for entry in entries] for k in range(3))


def _contents(place: Place) -> dict[Any, Any]:
    holder, names = place.holder, place.names
    if names is not None:
        if isinstance(holder, dict):
            return {name: value for name, value in holder.items() if name in names}
        return {name: getattr(holder, name) for name in cast(set[str], names) if _has(holder, name)}
    if isinstance(holder, dict | list | deque | set):
        if len(holder) > LONGEST:
            ends = {} if isinstance(holder, dict | set) else {0: holder[0], -1: holder[-1]}
            return {len: len(holder)} | ends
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


def _differences(place: Place, before: dict[Any, Any]) -> list[Any]:
    now, missing = _contents(place), object()
    return [key for key in before | now if not _is_same(before.get(key, missing), now.get(key, missing))]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and issubclass(type(old), _PLAIN) and old == new)


def _name(place: Place, key: Any) -> str:
    if key in ("", len) or isinstance(place.holder, CellType):
        return place.label
    return f"{place.label}[{key!r:.40}]" if place.names is None else f"{place.label}.{key}".lstrip(".")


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
