"""How much SQL the proxy takes on, so that no statement overflows the stack or takes more than linear time.

Each limit is checked before the step that it protects: the words before sqlglot parses them, and the tree before
anything walks up it. The cost of binding also depends on the catalog, so that is counted as it is spent.
"""

from collections.abc import Callable, Sequence

from sqlglot import exp

from weproxy.errors import NotAccelerated, unsupported

TOO_COMPLEX = "it is too complex"
MOST_TOKENS = 600_000  # nine for each parameter that the protocol allows, as in VALUES (CAST($1 AS text)), ...
MOST_NESTING = 100  # brackets and CASEs inside each other
LONGEST_CHAIN = 5_000  # tokens that sqlglot may have to take in by recursion
MOST_DEPTH = 5_000  # of the tree, in which each term of a OR b OR ... is a level

# sqlglot reads some constructs twice, which doubles its work at each level at which they are nested.
_BASE_NODES, _NODES_PER_TOKEN = 20_000, 2
_BASE_STEPS, _STEPS_PER_TOKEN = 3_000_000, 30  # a step is about as costly as a visit to one node
_STEPS_PER_WALK = 5

_CLOSERS = {"(": ")", "[": "]", "{": "}", "case": "end"}
# sqlglot reads what these separate in a loop...
_SEPARATORS = frozenset({",", "and", "or", "when", "join", "union", "intersect", "except"})
# ...unless one of these has made it descend, as it then need not come back before the bracket closes.
_DESCENDING = frozenset({"select", "from", "with", "join", "straight_join", "if", ":=", "=>"})
_NESTED_TYPES = frozenset({"array", "list", "map", "struct", "object", "nested", "nullable", "range", "union", "file"})


class WorkBudget:
    """The steps that one pass over a statement may take. They are counted, so the outcome is the same every time."""

    def __init__(self, tokens: int, reason: str = TOO_COMPLEX) -> None:
        self._left, self._reason = _BASE_STEPS + _STEPS_PER_TOKEN * tokens, reason

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise self.exhausted()

    def exhausted(self) -> NotAccelerated:
        return unsupported(self._reason)

    def walk(self, node: exp.Expr, prune: Callable[[exp.Expr], bool] | None = None) -> list[exp.Expr]:
        nodes = list(node.walk(prune=prune))
        self.spend(_STEPS_PER_WALK + len(nodes))
        return nodes


def most_nodes(tokens: int) -> int:
    """How many nodes sqlglot may make, with those that it throws away."""
    return _BASE_NODES + _NODES_PER_TOKEN * tokens


def check_words(words: Sequence[str]) -> None:
    """sqlglot is compiled, so where it recurses too deeply there is no RecursionError: the process dies."""
    if len(words) > MOST_TOKENS:
        raise unsupported(f"it has more than {MOST_TOKENS:,} tokens")
    around: list[tuple[str, int, int]] = []  # each open bracket's closer, and the two counts outside it
    chain = floor = 0  # a separator takes the chain back to the floor
    previous = ""
    for word in words:
        chain += 1
        if word in _CLOSERS and not (word == "case" and previous in (".", "as")):
            around.append((_CLOSERS[word], chain, floor))
            floor = chain
            if len(around) > MOST_NESTING:
                raise unsupported(f"it nests brackets or CASE more than {MOST_NESTING} deep")
        elif around and word == around[-1][0] and not (word == "end" and previous == "."):
            _, chain, floor = around.pop()
        else:
            floor += word in _DESCENDING or (word == "<" and previous in _NESTED_TYPES)
            chain = floor if word in _SEPARATORS else chain
        if chain > LONGEST_CHAIN:
            raise unsupported(f"it chains more than {LONGEST_CHAIN:,} tokens in one expression or clause")
        previous = word


def check_tree(tree: exp.Expr) -> None:
    level = [tree]
    for _ in range(MOST_DEPTH):
        if not (level := [part for node in level for part in node.iter_expressions()]):
            return
    raise unsupported(f"its expressions are more than {MOST_DEPTH:,} levels deep")
