"""Writes a rule out as loops over the weights, with nothing stored between its operations.

There is a pass for each round of sums that the rule needs, and then one that writes. So a step
that turns out not to be finite has changed nothing.
"""

from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import Any, NamedTuple

from torchtrace.optim.kernel.expression import Expression, GroupOption, Sum
from torchtrace.optim.rule import PER_GROUP, Rule, RuleOptions, Transition, advance, fault_probe

# A row is a stretch of one parameter. ``addresses`` has the gradient, the weights and each vector of
# state for every parameter, then the scalars and the count of steps. ``numbers`` has each field of the
# transition and each per-stream option for every stream, the first group's options, and then every
# group's own.
_KERNEL = """
def kernel(first_stage, last_stage, first_row, last_row, streams, rows, addresses, numbers, sums):
    params, result = rows[-1, 0] + 1, len(rows)
    options, scalars = {fields} * streams, {vectors} * params
    change = zeros({row_size}, real)
    for stage in range(first_stage, last_stage):
        for total in range(len(sums)):
            for stream in range(streams):
                whole = 0.0
                for row in range(len(rows)):
                    whole += sums[total, stream, row]
                sums[total, stream, result] = whole
{stages}
    return True
"""
_ROWS = """\
for row in range(first_row, last_row):
    param, group, start, count = rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3]
    size = rows[row, 4]
    weight = pointer(addresses[params + param], start)
"""
_STREAMS = """\
for stream in range(streams):
    if numbers[5 * streams + stream]:
"""
_COUNT = "count_pointer(addresses[-1], 0)[0] += learned\n"


class Source(NamedTuple):
    text: str
    stages: int
    """The passes, and a last stage that writes the scalars."""
    sums: int


class Shape(NamedTuple):
    """All that a kernel depends on, besides its rule and dtype."""

    vectors: tuple[str, ...]
    scalars: tuple[str, ...]
    numbers: tuple[str, ...]
    """The options that may change between steps."""
    fixed: dict[str, Any]
    grouped: bool
    streamed: bool
    row_size: int
    per_stream: tuple[str, ...]
    """The options that have a number for each stream."""
    reduction: str


def write_kernel(rule: Rule, shape: Shape) -> Source:
    # The loops pass over a stream that is not active.
    transition = Transition._make([*(Expression(f"numbers[{k} * streams + stream]") for k in range(5)), True])
    grad = Expression("grad[i]", per_weight=True)
    state: dict[str, Any] = {
        name: Expression(f"state_{k}[i]", per_weight=True) for k, name in enumerate(shape.vectors)
    }
    cells = {name: f"pointer(addresses[scalars + {k}], 0)[stream]" for k, name in enumerate(shape.scalars)}
    state |= {name: Expression(f"float({cell})") for name, cell in cells.items()}
    change, moved = advance(rule, grad, transition, state, _options(shape), skip=False)
    new = {name: Expression("{0}", moved[name]) for name in state}
    if any(new[name].per_weight for name in cells):
        raise TypeError("it keeps a vector in its scalar state")
    update = Expression("{0}", change, per_weight=True)
    probe = Expression("{0}", fault_probe(grad, transition))

    sums = _find_sums([probe, update, *new.values()])
    stages = []
    for index in range(max(total.passes for total in sums)):
        due = {f"total_{k}": (k, total) for k, total in enumerate(sums) if total.passes == index + 1}
        lines = _Lines(sums)
        lines.before += [f"{name} = real(0)" for name in due]
        for name, (_, total) in due.items():
            term = lines.real(total.term)
            lines.inside.append(f"{name} = add_in_any_order({name}, {term})")
        after = [f"sums[{k}, stream, row] = {name}" for name, (k, _) in due.items()]
        stages.append(_ROWS + _nested(_over_weights(shape, lines, after)))

    lines = _Lines(sums)
    verdict = f"if not abs({lines.name(probe)}) < largest: return False"
    stages.append(_over_streams([*lines.before, verdict]) + _writing_pass(shape, sums, update, new))

    lines = _Lines(sums)
    stores = [f"{cell} = {lines.name(new[name])}" for name, cell in cells.items()]
    stores.append("learned = 1")
    stages.append("learned = 0\n" + _over_streams([*lines.before, *stores]) + _COUNT)

    body = "".join(f"if stage == {index}:\n{_nested(stage)}" for index, stage in enumerate(stages))
    text = _KERNEL.format(
        fields=6 + len(shape.per_stream),
        vectors=2 + len(shape.vectors),
        row_size=shape.row_size * shape.streamed,
        stages=_nested(body, 2),
    )
    return Source(text, len(stages), len(sums))


def _options(shape: Shape) -> RuleOptions:
    options = {name: Expression(f"numbers[options + {k}]") for k, name in enumerate(shape.numbers)}
    for k, name in enumerate(PER_GROUP if shape.grouped else ()):
        place = f"options + {len(shape.numbers) + k} + {len(PER_GROUP)} * group"
        options[name] = GroupOption(f"real(numbers[{place}])", options[name])
    options |= {
        name: Expression(f"numbers[{k} * streams + stream]") for k, name in enumerate(shape.per_stream, 6)
    }
    return RuleOptions(**shape.fixed, **options)


def _writing_pass(shape: Shape, sums: list[Sum], update: Expression, new: dict[str, Expression]) -> str:
    lines = _Lines(sums)
    # A decaying float would stick at a denormal, which is slow on some CPUs.
    values = [lines.real(new[name]) for name in shape.vectors]
    stores = [f"state_{k}[i] = {v} if abs({v}) > tiny else real(0)" for k, v in enumerate(values)]
    stores.append(f"{'change' if shape.streamed else 'weight'}[i] += {lines.real(update)}")
    lines.inside += stores
    loops = _over_weights(shape, lines, [])
    if shape.streamed:
        share = " / real(streams)" if shape.reduction == "mean" else ""
        loops += f"for i in range(count):\n    weight[i] += change[i]{share}\n    change[i] = 0\n"
    return _ROWS + _nested(loops)


def _over_weights(shape: Shape, lines: "_Lines", after: list[str]) -> str:
    pointers = ["grad = pointer(addresses[param], stream * size + start)"] + [
        f"state_{k} = pointer(addresses[{2 + k} * params + param], stream * size + start)"
        for k in range(len(shape.vectors))
    ]
    loop = ["for i in range(count):", *map(_nested, lines.inside)]
    return _over_streams([*pointers, *lines.before, *loop, *after])


def _over_streams(lines: Iterable[str]) -> str:
    return _STREAMS + _nested("\n".join(lines), 2) + "\n"


def _nested(text: str, depth: int = 1) -> str:
    return indent(text, "    " * depth)


def _find_sums(roots: list[Expression]) -> list[Sum]:
    seen: dict[Expression, None] = {}
    while roots:
        node = roots.pop()
        if node not in seen:
            seen[node] = None
            roots += [node.term] if isinstance(node, Sum) else node.args
    return [node for node in seen if isinstance(node, Sum)]


class _Lines:
    """The assignments that give names to values: scalars ``before`` a loop, and the rest ``inside`` it."""

    def __init__(self, sums: Sequence[Sum]) -> None:
        self.before: list[str] = []
        self.inside: list[str] = []
        self._names: dict[Expression, str] = {s: f"sums[{k}, stream, result]" for k, s in enumerate(sums)}

    def name(self, node: Expression) -> str:
        if node not in self._names:
            args = [self.real(arg) if node.per_weight else self.name(arg) for arg in node.args]
            self._names[node] = name = f"value_{len(self._names)}"
            varies = node.per_weight and not isinstance(node, GroupOption)
            (self.inside if varies else self.before).append(f"{name} = {node.source.format(*args)}")
        return self._names[node]

    def real(self, node: Expression) -> str:
        """Scalars are worked out in float64, but must not widen the vectors' arithmetic."""
        return self.name(node if node.per_weight else Expression("real({0})", node))
