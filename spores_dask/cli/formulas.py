"""Builds a Dask array from the text of an expression. Only the operations listed here can be named."""

import ast
import operator
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array

LONGEST = 2000
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.MatMult: operator.matmul, ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_NAMES = "abs diag dot einsum exp log log1p maximum mean minimum outer sqrt square sum tanh trace where"
_FUNCTIONS = {name: getattr(da, name) for name in _NAMES.split()} | {"norm": da.linalg.norm}


def build(text: str, arrays: Mapping[str, Array]) -> Array:
    try:
        if len(text) > LONGEST:
            raise ValueError(f"it is longer than {LONGEST} characters")
        result = _value(ast.parse(text.strip(), mode="eval").body, arrays)
    except (
        SyntaxError,
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        NotImplementedError,
    ) as error:
        raise ValueError(f"Cannot build the expression: {error}") from None
    if not isinstance(result, Array):
        raise ValueError("The expression uses no array")
    return result


def _value(node: ast.expr, arrays: Mapping[str, Array]) -> Any:
    def number_or_array(operand: ast.expr) -> Any:
        value = _value(operand, arrays)
        if not isinstance(value, Array | int | float):
            raise ValueError(f"{ast.unparse(operand)} is not a number or an array")
        return value

    match node:
        case ast.Constant(value=int() | float() | str() | None as constant):
            return constant
        case ast.Name(id=name):
            if name not in arrays:
                raise ValueError(f"{name} is not defined. Give it as {name}=FILE or {name}=ROWSxCOLUMNS")
            return arrays[name]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            a, b = number_or_array(left), number_or_array(right)
            # Python's own integers would grow without bound.
            return _OPERATORS[type(op)](a if isinstance(a, Array) or isinstance(b, Array) else float(a), b)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](number_or_array(operand))
        case ast.Attribute(value, "T"):
            return number_or_array(value).T
        case ast.Tuple(items):
            return tuple(_value(item, arrays) for item in items)
        case ast.Slice(None, None, None):
            return np.s_[:]
        case ast.Subscript(value, index):
            return number_or_array(value)[_value(index, arrays)]
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name) as callee, args, keywords) if name in _FUNCTIONS:
            is_method = isinstance(callee, ast.Attribute) and ast.unparse(callee.value) not in (
                "np",
                "da",
                "np.linalg",
                "da.linalg",
            )
            given = [callee.value, *args] if is_method and isinstance(callee, ast.Attribute) else args
            if all(keyword.arg in ("axis", "keepdims") for keyword in keywords):
                named = {str(keyword.arg): _value(keyword.value, arrays) for keyword in keywords}
                return _FUNCTIONS[name](*(_value(arg, arrays) for arg in given), **named)
    raise ValueError(
        f"{ast.unparse(node)} is not allowed. There are arithmetic, comparisons, .T, and {', '.join(_FUNCTIONS)}"
    )
