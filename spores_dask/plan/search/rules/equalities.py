"""The equalities of relational algebra, as one table. relations.egg declares their terms and analyses.

a, b, c and d are relations, i and j indices, x and y constants, f a function and p a sparse input.
To add a rule, add a row: the tests check each row numerically.
"""

from typing import NamedTuple

from ....ir.nodes import OPERATORS


class Rule(NamedTuple):
    left: str
    right: str
    when: str = ""


ZERO, ONE = "(bigrat (bigint 0) (bigint 1))", "(bigrat (bigint 1) (bigint 1))"


def _lacks(relation: str, index: str) -> str:
    return f"(set-not-contains (free {relation}) {index})"


def _narrow(a: str, b: str) -> str:
    """A condition that limits the indices of a join. Joins of many indices are never part of a good plan, and there are
    very many of them."""
    return f"(<= (set-length (set-union (free {a}) (free {b}))) (width))"


_ALIKE = "(= (size i) (size j))" + _lacks("(Agg j b)", "i")
_AB, _AC = "(Agg i (Join a b))", "(Agg i (Join a c))"
_COVERS = "(= (set-length (set-diff (free p) (free b))) 0)"

# fmt: off
# The paper's equalities that cannot make a sum lose digits, and the push of a sparse pattern through maps.
REORDER = {
    "join commutes":             Rule("(Join a b)", "(Join b a)"),
    "join associates":           Rule("(Join (Join a b) c)", "(Join a (Join b c))", _narrow("b", "c")),
    "union commutes":            Rule("(Union a b)", "(Union b a)"),
    "aggregates commute":        Rule("(Agg i (Agg j a))", "(Agg j (Agg i a))"),
    "aggregate enters join":     Rule("(Agg i (Join a b))", "(Join a (Agg i b))", _lacks("a", "i")),
    "aggregate leaves join":     Rule("(Join a (Agg i b))", "(Agg i (Join a b))", _lacks("a", "i") + _narrow("a", "b")),
    "aggregates merge":          Rule("(Union (Agg i a) (Agg j b))", "(Agg i (Union a (Rename j i b)))", _ALIKE),
    "aggregates merge, scaled":  Rule("(Union (Agg i a) (Scale x (Agg j b)))",
                                      "(Agg i (Union a (Scale x (Rename j i b))))", _ALIKE),
    "factor":                    Rule("(Union (Join a b) (Join a c))", "(Join a (Union b c))"),
    "factor, scaled":            Rule("(Union (Join a b) (Scale x (Join a c)))", "(Join a (Union b (Scale x c)))"),
    "factor a constant":         Rule("(Union (Scale x a) (Scale x b))", "(Scale x (Union a b))"),
    "factor from itself":        Rule("(Union (Join a b) a)", f"(Join a (Union b (Const {ONE})))"),
    "factor from a multiple":    Rule("(Union (Join a b) (Scale x a))", "(Join a (Union b (Const x)))"),
    "factor from itself, scaled": Rule("(Union a (Scale x (Join a b)))", f"(Join a (Union (Const {ONE}) (Scale x b)))"),
    "identity commutes":         Rule("(Delta i j)", "(Delta j i)"),
    "identity renames":          Rule("(Agg j (Join (Delta i j) a))", "(Rename j i a)", "(!= i j)"),
    "identity moves an index":   Rule("(Join (Delta i j) a)", "(Join (Delta i j) (Rename j i a))",
                                      "(set-contains (free a) j) (= a (Rel n l))"),
    "pattern meets map":         Rule("(Join a b)", "(Join a (At p b))", "(zero-outside a p) (costly b)" + _COVERS),
    "pattern enters map":        Rule("(At p (Map1 f b))", "(At p (Map1 f (At p b)))", _COVERS),
    "pattern enters binary map": Rule("(At p (Map2 f b c))", "(At p (Map2 f (At p b) c))", _COVERS),
}

# A long sum is written from the left, so its products have another term before them. They were rounded as much already
# as they are by regrouping. Where unions associate, these rules are left out.
FACTOR = {
    "factor past a term":        Rule(f"(Union (Union d {_AB}) {_AC})", "(Union d (Agg i (Join a (Union b c))))"),
    "past a term, first scaled": Rule(f"(Union (Union d (Scale y {_AB})) {_AC})",
                                      "(Union d (Agg i (Join a (Union (Scale y b) c))))"),
    "past a term, last scaled":  Rule(f"(Union (Union d {_AB}) (Scale x {_AC}))",
                                      "(Union d (Agg i (Join a (Union b (Scale x c)))))"),
    "past a term, both scaled":  Rule(f"(Union (Union d (Scale y {_AB})) (Scale x {_AC}))",
                                      "(Union d (Agg i (Join a (Union (Scale y b) (Scale x c)))))"),
}

# The paper's equalities that regroup a sum, which can cancel.
EXPAND = {
    "union associates":          Rule("(Union (Union a b) c)", "(Union a (Union b c))"),
    "join distributes":          Rule("(Join a (Union b c))", "(Union (Join a b) (Join a c))"),
    "constant distributes":      Rule("(Scale x (Union a b))", "(Union (Scale x a) (Scale x b))"),
    "aggregate distributes":     Rule("(Agg i (Union a b))", "(Union (Agg i a) (Agg i b))"),
}

# Constant folding. A term that is folded takes no part in further matches, or constants would breed.
FOLD = {
    "constant joins":            Rule("(Join (Const x) a)", "(Scale x a)"),
    "constant joins, right":     Rule("(Join a (Const x))", "(Scale x a)"),
    "constant leaves join":      Rule("(Join (Scale x a) b)", "(Scale x (Join a b))", "(!= (Scale x a) a)"),
    "constant leaves, right":    Rule("(Join b (Scale x a))", "(Scale x (Join b a))", "(!= (Scale x a) a)"),
    "constant leaves aggregate": Rule("(Agg i (Scale x a))", "(Scale x (Agg i a))", "(!= (Scale x a) a)"),
    "scales multiply":           Rule("(Scale x (Scale y a))", "(Scale (* x y) a)", "(!= (Scale y a) a)"),
    "constants multiply":        Rule("(Scale x (Const y))", "(Const (* x y))"),
    "constants add":             Rule("(Union (Const x) (Const y))", "(Const (+ x y))"),
    "constant inverts":          Rule("(Map1 0 (Const x))", f"(Const (/ {ONE} x))", f"(!= x {ZERO})"),
    "times one":                 Rule(f"(Scale {ONE} a)", "a"),
    "times zero":                Rule(f"(Scale {ZERO} a)", f"(Const {ZERO})"),
    "plus zero":                 Rule(f"(Union a (Const {ZERO}))", "a"),
    "zero plus":                 Rule(f"(Union (Const {ZERO}) a)", "a"),
    "equal terms":               Rule("(Union a a)", f"(Scale (+ {ONE} {ONE}) a)"),
    "term and multiple":         Rule("(Union a (Scale x a))", f"(Scale (+ x {ONE}) a)"),
    "multiple and term":         Rule("(Union (Scale x a) a)", f"(Scale (+ x {ONE}) a)"),
    "two multiples":             Rule("(Union (Scale x a) (Scale y a))", "(Scale (+ x y) a)"),
    "aggregate of a constant":   Rule("(Agg i a)", "(Scale x a)", _lacks("a", "i") + "(= x (size i))"),
    "identity squared":          Rule("(Join (Delta i j) (Delta i j))", "(Delta i j)"),
    "identity's diagonal":       Rule("(Delta i i)", f"(Const {ONE})"),
    "identity's row sum":        Rule("(Agg j (Delta i j))", f"(Const {ONE})", "(!= i j)"),
    "identity's column sum":     Rule("(Agg i (Delta i j))", f"(Const {ONE})", "(!= i j)"),
}
# fmt: on


_NEVER_MADE = ("(Union ", "(Delta ", "(Map1 ", "(Map2 ")  # by a rule whose left side has none


def declarations(sampled: bool, ruleset: str, terms: str) -> str:
    """The table as egglog rulesets. With `sampled`, a rule sees only some of its matches in an iteration.

    Compiling a rule takes longer than running it on a small region. So those are left out that are not in the ruleset,
    or can never match what grows from these terms.
    """
    missing = [operator for operator in _NEVER_MADE if operator not in terms]

    def may_match(rules: dict[str, Rule]) -> list[Rule]:
        return [rule for rule in rules.values() if not any(operator in rule.left for operator in missing)]

    lines = ["(ruleset reorder) (ruleset factor) (ruleset expand)"]
    for op, term in {"scale": "(Scale x a0)", "mul": "(Join a0 a1)", "add": "(Union a0 a1)"}.items():
        for zeros in OPERATORS[op].zero_sets:
            absent = " ".join(f"(zero-outside a{n} p)" for n in zeros)
            lines.append(f"(rule ((= e {term}) {absent}) ((zero-outside e p)) :ruleset analysis)")
    for name, rules in (("reorder", REORDER), ("factor", FACTOR), ("expand", EXPAND)):
        for left, right, when in may_match(rules) if name in ruleset.split("-and-") else ():
            if sampled and left.startswith(("(Join", "(Union", "(Agg")):
                when += f"(= (% (tag {left}) (period)) (turn))"
            lines.append(f"(rewrite {left} {right} :when ({when}) :ruleset {name})")
    lines += [
        f"(rewrite {left} {right} :subsume :when ({when}) :ruleset analysis)" for left, right, when in may_match(FOLD)
    ]
    lines.append("(unstable-combined-ruleset reorder-and-factor reorder factor)")
    lines.append("(unstable-combined-ruleset reorder-and-expand reorder expand)")
    return "\n".join(lines)
