"""Evaluates the integer arithmetic of $((...)), whose syntax is Python's except for division and logic."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

_LARGEST = 2**63
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1), ast.Mod: operator.mod},
    **{ast.Pow: lambda a, b: a ** min(b, 64), ast.LShift: lambda a, b: a << min(b, 64), ast.RShift: operator.rshift},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
}


def value_of(expression: str, variable: Callable[[str], str]) -> int | None:
    """Returns the expression's value, or None if it cannot be known."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name):
                result = int(variable(name))
            case ast.UnaryOp(ast.USub(), operand):
                result = -value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                result = _OPERATORS[type(op)](value(left), value(right))
            case _:
                raise ValueError
        if abs(result) >= _LARGEST:
            raise ValueError
        return int(result)

    try:
        return value(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
        return None
