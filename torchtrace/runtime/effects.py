"""What the operations of a traced graph do to memory."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def memory(values: Any) -> set[Any]:
    """The storages of all the tensors in a nest."""
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


def written(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments whose contents an operation changes."""
    if not isinstance(operation, torch._ops.OpOverload) or torch.Tag.inplace_view in operation.tags:
        return []
    given = zip_longest(operation._schema.arguments, args)
    return tree_leaves([kwargs.get(arg.name, value) for arg, value in given if arg.is_write])
