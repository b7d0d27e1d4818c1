"""Stand-ins for numbers and vectors, which note down the arithmetic that a rule does on them."""

from collections.abc import Callable
from typing import Any, NoReturn


def _operators(symbol: str) -> tuple[Callable[..., "Expression"], ...]:
    source = f"{{0}} {symbol} {{1}}"
    return (lambda a, b: Expression(source, a, b)), (lambda a, b: Expression(source, b, a))


class Expression:
    """Python source with a ``{k}`` for each argument. The arguments are expressions or numbers."""

    __array_ufunc__ = None

    def __init__(self, source: str, *args: Any, per_weight: bool = False) -> None:
        self.source = source
        self.args = [arg if isinstance(arg, Expression) else Expression(repr(float(arg))) for arg in args]
        self.per_weight: bool = per_weight or any(arg.per_weight for arg in self.args)
        self.passes: int = max((arg.passes for arg in self.args), default=0)
        """How many passes over the weights must end before the value is known."""

    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __truediv__, __rtruediv__ = _operators("/")

    def __neg__(self) -> "Expression":
        return Expression("-{0}", self)

    def __abs__(self) -> "Expression":
        return Expression("abs({0})", self)

    def sum(self) -> "Expression":
        return Sum(self) if self.per_weight else self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("it reads or branches on a value")

    __bool__ = __eq__ = __ne__ = __array__ = _refuse
    __hash__ = object.__hash__


class Sum(Expression):
    """A sum over every weight."""

    def __init__(self, term: Expression) -> None:
        super().__init__("")
        self.term, self.passes = term, term.passes + 1


class GroupOption(Expression):
    """A number that each group of weights has for itself."""

    def __init__(self, source: str, first: Expression) -> None:
        super().__init__(source, per_weight=True)
        self.first = first
