"""Parts of a parsed query as SQL again, for its probes."""

from sqlglot import exp

from weproxy.rewrite.capacity import Allowance
from weproxy.rewrite.catalog import Names
from weproxy.rewrite.lexer import tokenize
from weproxy.rewrite.shape import DIALECT, Template

_STEPS_PER_NODE = 5  # to copy and print it


class Printer:
    """Prints each part once, as a statement's probes share most of theirs and one may be a huge list."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._printed: dict[tuple[int, bool], tuple[str, exp.Expr]] = {}  # holding the node keeps its id taken
        self._names: dict[str, Names] = {}
        self._templates: dict[str, Template] = {}

    def sql(self, node: exp.Expr, with_joins: bool = True) -> str:
        """sqlglot hangs the joins of a bracketed FROM item on its first table, hence `with_joins`."""
        drops_joins = not with_joins and not isinstance(node, exp.Select) and bool(node.args.get("joins"))
        if (key := (id(node), drops_joins)) not in self._printed:
            self._allowance.spend(_STEPS_PER_NODE * len(self._allowance.walk(node)))
            copy = node.copy()
            if drops_joins:
                copy.set("joins", None)
            for select in copy.find_all(exp.Select):
                select.set("locks", None)
            self._printed[key] = copy.sql(DIALECT, normalize_functions=False, copy=False), node
        sql, _ = self._printed[key]
        self._allowance.spend(1 + len(sql) // 100)
        return sql

    def names(self, node: exp.Expr) -> Names:
        if (sql := self.sql(node, with_joins=False)) not in self._names:
            self._names[sql] = Names.of(tokenize(sql), node)
        return self._names[sql]

    def template(self, sql: str) -> Template:
        if sql not in self._templates:
            self._allowance.spend(len(sql))
            self._templates[sql] = Template(sql)
        return self._templates[sql]
