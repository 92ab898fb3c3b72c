"""Calls of word operations in a parsed query."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from sqlglot import exp

from weproxy.sql.functions import FUNCTIONS, TUNING_PARAMETERS, Function
from weproxy.sql.shape import GROUPING

_OPTIONAL = frozenset({"context", "contexts", "options", *TUNING_PARAMETERS})


@dataclass(frozen=True, eq=False)
class Call:
    node: exp.Anonymous
    name: str  # as written
    function: Function
    arguments: Mapping[str, exp.Expr]  # by parameter name, in the order written
    is_qualified: bool  # written as weproxy.name(...)
    item: exp.Expr | None  # the FROM item that it is, if it is one

    @property
    def default_contexts(self) -> Collection[str] | None:
        """Unless a column gives it one. None if it names its own."""
        return None if self.arguments.keys() & {"context", "contexts"} else ["default"]

    @property
    def name_node(self) -> exp.Expr:
        return self.node.this if isinstance(self.node.this, exp.Identifier) else self.node


def find_calls(tree: exp.Expr, functions: Mapping[str, Function] = FUNCTIONS) -> Iterator[Call]:
    """Every call with the name and the arguments of a word operation, outer ones first."""
    for node in tree.find_all(exp.Anonymous, bfs=False):
        name = "grouping" if node.name == GROUPING else node.name
        function, (schema, whole) = functions.get(name), _qualifier(node)
        if function is None or schema not in ("", "weproxy"):
            continue
        item = whole.parent if isinstance(whole.parent, exp.Table | exp.Lateral) and whole.arg_key == "this" else None
        if name == "grouping" and (item is None or schema):
            continue
        if (arguments := _by_name(node, function, bool(schema))) is not None:
            yield Call(node, name, function, arguments, schema == "weproxy", item)


def _qualifier(node: exp.Anonymous) -> tuple[str, exp.Expr]:
    """The schema written before a function's name, and the node of the whole call."""
    if isinstance(node.parent, exp.Dot) and node.arg_key == "expression":
        return node.parent.this.name, node.parent
    return node.parent.db if isinstance(node.parent, exp.Table) else "", node


def _by_name(node: exp.Anonymous, function: Function, is_qualified: bool) -> dict[str, exp.Expr] | None:
    arguments, positional = dict[str, exp.Expr](), function.parameters + function.optional + ("context",) * is_qualified
    for position, argument in enumerate(node.expressions):
        if isinstance(argument, exp.Kwarg | exp.PropertyEQ):
            arguments[argument.this.name] = argument.expression
        elif position < len(positional):
            arguments[positional[position]] = argument
    required = arguments.keys() - _OPTIONAL - {*function.optional}
    return arguments if len(arguments) == len(node.expressions) and required == set(function.parameters) else None
