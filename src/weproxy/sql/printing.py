"""Parts of a parsed query as SQL again, for its probes."""

from sqlglot import exp

from weproxy.sql.capacity import WorkBudget
from weproxy.sql.catalog import Names
from weproxy.sql.lexer import tokenize
from weproxy.sql.shape import DIALECT, Template

_STEPS_PER_NODE = 5  # to copy and print it
_CALLS_PRINTED_AT_ONCE = 3
_PRINTED_BY_PARENT = (exp.If, exp.And, exp.Or, exp.Array, exp.Unnest)


class Printer:
    """Prints each part once, as a statement's probes share most of theirs and one may be a huge list."""

    def __init__(self, budget: WorkBudget) -> None:
        self._budget = budget
        self._printed: dict[tuple[int, bool], tuple[str, exp.Expr]] = {}  # holding the node keeps its id taken
        self._names: dict[str, Names] = {}
        self._templates: dict[str, Template] = {}

    def sql(self, node: exp.Expr, with_joins: bool = True) -> str:
        """sqlglot hangs the joins of a bracketed FROM item on its first table, hence `with_joins`."""
        drops_joins = not with_joins and not isinstance(node, exp.Select) and bool(node.args.get("joins"))
        if (key := (id(node), drops_joins)) not in self._printed:
            self._budget.spend(_STEPS_PER_NODE * len(self._budget.walk(node)))
            copy = node.copy()
            if drops_joins:
                copy.set("joins", None)
            for select in copy.find_all(exp.Select):
                select.set("locks", None)
            self._printed[key] = self._print_from_the_inside(copy), node
        sql, _ = self._printed[key]
        self._budget.spend(1 + len(sql) // 100)
        return sql

    def _print_from_the_inside(self, copy: exp.Expr) -> str:
        """sqlglot prints the arguments of some functions twice, which takes exponential time where they are nested.

        So deep calls are printed first, and stand in the outer ones as text, whose growth can be counted.
        """
        levels, deep = {id(copy): 0}, []
        for node in copy.bfs():
            if isinstance(node, exp.Distinct) and isinstance(node.parent, exp.Count) and len(node.expressions) > 1:
                # sqlglot prints these many times over, and Postgres has no such count.
                raise self._budget.exhausted()
            if node is not copy:
                is_call = isinstance(node, exp.Func) and not isinstance(node, _PRINTED_BY_PARENT)
                levels[id(node)] = level = levels[id(node.parent)] + is_call
                if is_call and level % _CALLS_PRINTED_AT_ONCE == 0:
                    deep.append(node)
        for node in reversed(deep):
            node.replace(exp.Var(this=self._print(node.copy())))
        return self._print(copy)

    def _print(self, copy: exp.Expr) -> str:
        sql = copy.sql(DIALECT, normalize_functions=False, copy=False)
        self._budget.spend(len(sql) // 2)
        return sql

    def names(self, node: exp.Expr) -> Names:
        if (sql := self.sql(node, with_joins=False)) not in self._names:
            self._budget.spend(len(sql))
            self._names[sql] = Names.of(tokenize(sql), node)
        return self._names[sql]

    def template(self, sql: str) -> Template:
        if sql not in self._templates:
            self._budget.spend(len(sql))
            self._templates[sql] = Template(sql)
        return self._templates[sql]
