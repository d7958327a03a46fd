"""Programs as text: in linear-algebra notation where there is one, and as relations with named indices."""

import itertools
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ..ir.chains import SIGNS_HOLD
from ..ir.nodes import RECIPROCAL, Node, Program, Ref, Top, UnknownOperatorError, parts_of

SUM, PRODUCT, _MATMUL, _POWER, _ATOM = range(5)
_REDUCERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "fmax": "nanmax", "fmin": "nanmin"}
_LONGEST_REPEAT = 3  # a shared value with more operands than this gets a name
_DEEPEST = 12
_INDICES = "ijklmnpqrs"

Orientation = tuple[int | None, int | None]  # the labels that run down and across


class Text(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Notation:
    """Writes a program's values as formulas. With `relational`, every array shows its indices, and every sum what it
    runs over."""

    def __init__(self, program: Program, leaves: Sequence[str], scalars: Sequence[object], relational: bool) -> None:
        self.program, self.nodes, self.relational = program, program.nodes, relational
        self.leaves, self.scalars = leaves, scalars
        self.names = self._name_shared()
        self._fresh = itertools.count()

    def lines(self, results: Sequence[str]) -> list[str]:
        lines = []
        for at, name in self.names.items():
            lines.append(self._equation(name, Ref(at, tuple(range(len(self.nodes[at].shape)))), at))
        return lines + [
            self._equation(name, ref, None) for name, ref in zip(results, self.program.outputs, strict=True)
        ]

    def _equation(self, name: str, ref: Ref, defining: int | None) -> str:
        axes = sorted(ref.labels)
        ref = ref.relabel({label: n for n, label in enumerate(axes)})
        self._fresh = itertools.count(len(axes))
        frame = None if self.relational or len(axes) > 2 else _frame(range(len(axes)))
        left = name if frame else _indexed(name, range(len(axes)))
        return f"{left} = {(self._operator(ref, frame) if defining is not None else self._text(ref, frame)).text}"

    def _name_shared(self) -> dict[int, str]:
        needed = self.program.needed
        uses = Counter(ref.node for at in needed for ref in set(self.nodes[at].operands))
        uses.update(ref.node for ref in self.program.outputs)
        names: dict[int, str] = {}
        length: dict[int, int] = {}
        depth: dict[int, int] = {}
        for at in needed:
            below = [ref.node for ref in self.nodes[at].operands]
            length[at], depth[at] = (
                sum(length[n] for n in below) or 1,
                1 + max((depth[n] for n in below), default=0),
            )
            if len(self.nodes[at].shape) <= 2 and (
                (uses[at] > 1 and length[at] > _LONGEST_REPEAT) or depth[at] > _DEEPEST
            ):
                names[at], length[at], depth[at] = f"t{len(names) + 1}", 1, 1
        return names

    def _text(self, ref: Ref, frame: Orientation | None) -> Text:
        node = self.nodes[ref.node]
        if ref.node in self.names or node.op in ("leaf", "eye"):
            name = self.names.get(ref.node) or (self.leaves[node.attr] if node.op == "leaf" else "I")
            if frame is None:
                return Text(_indexed(name, ref.labels))
            return Text(name + "'" * (node.op != "eye" and bool(ref.labels) and ref.labels[0] == frame[1]))
        return self._operator(ref, frame)

    def _operator(self, ref: Ref, frame: Orientation | None) -> Text:
        node = self.nodes[ref.node]
        if node.op in ("const", "scalar"):
            value = node.attr if node.op == "const" else self.scalars[node.attr]
            return Text(_number(value), _ATOM if value >= 0 else SUM)  # type: ignore[operator]
        if node.op == "sum":
            return self._sum(node, ref, frame)
        if node.op == "take":
            return self._take(node, ref, frame)
        if node.op == "concat":
            return self._concat(node, ref, frame)
        if node.op in ("fold", "top", "one_hot", "table", "lapack"):
            return self._named(node, ref, frame)
        if node.op not in ("add", "mul", "scale", "copy", "map"):
            raise UnknownOperatorError(node, "the notation")
        operands = [operand.relabel(ref.labels) for operand in node.operands]
        if node.op == "add":
            return self._terms(ref, frame)
        if node.op in ("mul", "scale"):
            return self._product(*self._factors(ref, top=True), frame)
        if node.attr == SIGNS_HOLD:
            return self._text(operands[0], frame)
        if node.op == "copy":
            if frame is None or len(operands[0].labels) > 2:
                return self._text(operands[0], None)
            return Text(
                f"diag({self._text(Ref(operands[0].node, (0, 1)), (0, 1)).text})" + "'" * (ref.labels[0] == frame[1])
            )
        parts = [self._text(operand, frame) for operand in operands]
        if node.attr == RECIPROCAL:
            return Text(f"1 / {parts[0].within(_MATMUL)}", PRODUCT)
        if symbol := node.attr.function.symbol:
            return Text(f"({parts[0].text} {symbol} {parts[1].text})")
        return Text(f"{node.attr.name.removeprefix('special.')}({', '.join(part.text for part in parts)})")

    def _named(self, node: Node, ref: Ref, frame: Orientation | None) -> Text:
        """An operator that has no sign."""
        if node.op == "table":
            listed = f"arange({len(node.attr)})" if node.attr == range(len(node.attr)) else str(node.attr)
            return Text(listed if frame else _indexed(listed, ref.labels))
        reduced = [next(self._fresh) for _ in node.summed]
        operands = [self._text(operand.relabel([*ref.labels, *reduced]), None).text for operand in node.operands[:2]]
        if node.op == "lapack":
            return Text(f"{node.attr}({', '.join(operands[: 1 + (len(node.operands) == 5)])})")
        name = name_of(node.op, node.attr) + "_" * bool(reduced) + "".join(map(index_name, reduced))
        return Text(f"{name}({' where '.join(operands)})")

    def _take(self, node: Node, ref: Ref, frame: Orientation | None) -> Text:
        along, listed = next(self._fresh), self.nodes[node.operands[0].node]
        index, table = (operand.relabel([*ref.labels, along]) for operand in node.operands)
        if listed.op == "map" and listed.attr.name == "position":
            index = listed.operands[0].relabel(index.labels)
        if listed.op == "table" and isinstance(listed.attr, range):
            keys = f"{listed.attr.start}:{listed.attr.stop}"
        else:
            keys = self._text(index, frame and _frame(index.labels)).text
        if frame is None or len(table.labels) > 2 or len(index.labels) != 1:
            return Text(f"take_{index_name(along)}({self._text(table, None).text}, {keys})")
        if index.labels[0] == frame[0]:
            return Text(f"{self._text(table, (along, frame[1])).within(_ATOM)}[{keys}]")
        return Text(f"{self._text(table, (frame[0], along)).within(_ATOM)}[:, {keys}]")

    def _concat(self, node: Node, ref: Ref, frame: Orientation | None) -> Text:
        axis, parts = parts_of(node)
        label, listed = ref.labels[axis], (self._text(part.relabel(ref.labels), frame).text for part in parts)
        name = f"concat_{index_name(label)}" if frame is None else "vstack" if label == frame[0] else "hstack"
        return Text(f"{name}({', '.join(listed)})")

    def _terms(self, ref: Ref, frame: Orientation | None) -> Text:
        def terms(term: Ref, top: bool) -> Iterator[Ref]:
            node = self.nodes[term.node]
            if node.op == "add" and (top or term.node not in self.names):
                for operand in node.operands:
                    yield from terms(operand.relabel(term.labels), False)
            else:
                yield term

        signed = []
        for term in terms(ref, True):
            coefficient, factors = self._factors(term)
            signed.append((coefficient < 0, self._product(abs(coefficient), factors, frame).within(PRODUCT)))
        if signed[0][0]:
            signed.sort(key=lambda pair: pair[0])
        text = "".join(f" {'-' if negative else '+'} {term}" for negative, term in signed)
        return Text("-" * signed[0][0] + text[3:], SUM)

    def _factors(self, ref: Ref, top: bool = False) -> tuple[Fraction, list[Ref]]:
        node = self.nodes[ref.node]
        if node.op not in ("mul", "scale") or (ref.node in self.names and not top):
            return Fraction(1), [ref]
        coefficient, factors = node.attr or Fraction(1), list[Ref]()
        for operand in node.operands:
            more = self._factors(operand.relabel(ref.labels))
            coefficient, factors = coefficient * more[0], factors + more[1]
        return coefficient, factors

    def _product(self, coefficient: Fraction, factors: list[Ref], frame: Orientation | None) -> Text:
        above, below = [Text(_number(coefficient.numerator))] * (abs(coefficient.numerator) != 1), list[Text]()
        for factor, power in sorted(Counter(factors).items(), key=lambda pair: bool(pair[0].labels)):
            node, side = self.nodes[factor.node], above
            if node.attr == RECIPROCAL and factor.node not in self.names:
                factor, side = node.operands[0].relabel(factor.labels), below
            text = self._text(factor, frame)
            side.append(text if power == 1 else Text(f"{text.within(_ATOM)}^{power}", _POWER))
        below += [Text(_number(coefficient.denominator))] * (coefficient.denominator != 1)
        if len(above) == 1 and not below and coefficient.numerator != -1:
            return above[0]
        top = " * ".join(part.within(_POWER) for part in above) or "1"
        bottom = "".join(f" / {part.within(_POWER)}" for part in below)
        return Text("-" * (coefficient.numerator == -1) + top + bottom, PRODUCT)

    def _sum(self, node: Node, ref: Ref, frame: Orientation | None) -> Text:
        summed = [next(self._fresh) for _ in node.summed]
        body = node.operands[0].relabel([*ref.labels, *summed])
        if (inner := self.nodes[body.node]).op == "map" and self.nodes[inner.operands[-1].node].op == "top":
            part = "values" if self.nodes[inner.operands[0].node].attr[0] else "places"
            return Text(f"{part}({self._text(inner.operands[-1].relabel(body.labels), None).text})")
        if frame is not None:
            if len(summed) == 1 and ref.labels and (product := self._matrix_product(body, summed[0], frame)):
                return product
            if not ref.labels and len(summed) <= 2:
                ways = (
                    self._text(body, _frame(labels)).text
                    for labels in (summed, summed[::-1], [None, *summed])[: 4 - len(summed)]
                )
                return Text(f"sum({min(ways, key=len)})")
            if len(body.labels) == 2:
                down = ref.labels[0] == frame[0]
                lines = (ref.labels[0], summed[0]) if down else (summed[0], ref.labels[0])
                return Text(f"{'rowsums' if down else 'colsums'}({self._text(body, lines).text})")
        return Text(f"Σ_{''.join(map(index_name, summed))}({self._text(body, None).text})")

    def _matrix_product(self, body: Ref, inner: int, frame: Orientation) -> Text | None:
        coefficient, factors = self._factors(body)
        left = [factor for factor in factors if frame[0] in factor.labels]
        right = [factor for factor in factors if frame[1] in factor.labels]
        (left if right and not left else right).extend(f for f in factors if f not in left and f not in right)
        if set(left) & set(right) or not all(any(inner in f.labels for f in side) for side in (left, right)):
            return None
        a = self._product(coefficient, left, (frame[0], inner)).within(_MATMUL)
        return Text(f"{a} @ {self._product(Fraction(1), right, (inner, frame[1])).within(_POWER)}", _MATMUL)


def name_of(op: str, reducer: Any) -> str:
    if isinstance(reducer, Top):
        return f"{'top' if reducer.largest else 'bottom'}{reducer.places}"
    return _REDUCERS.get(reducer, op)


def letters(taken: Sequence[str]) -> Iterator[str]:
    """Names for arrays that have none."""
    names = (f"{letter}{n or ''}" for n in itertools.count() for letter in string.ascii_uppercase.replace("I", ""))
    return (name for name in names if name not in taken)


def _frame(labels: Sequence[int | None]) -> Orientation:
    down, across, *_ = *labels, None, None
    return down, across


def index_name(label: int) -> str:
    return _INDICES[label % len(_INDICES)] + "'" * (label // len(_INDICES))


def _indexed(name: str, labels: Sequence[int]) -> str:
    return f"{name}[{','.join(map(index_name, labels))}]" if labels else name


def _number(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
