"""The word operations that users can call, as the proxy sees them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

ARRAY_PARAMETERS = frozenset({"set", "labels", "qs", "tokens"})
SET_PARAMETERS = frozenset({"set", "labels"})  # searched in, and not searched for
TUNING_PARAMETERS = {"recall": "float8", "plan": "text", "probes": "bigint", "verify": "bigint"}  # with their types

_NOT_TEXTS = frozenset({"k", "axis", "min_similarity", "skipped", "is_filtered", "source_id", "step"})
_TYPES = {"k": "integer", "similarity": "real", "min_similarity": "real"} | dict.fromkeys(ARRAY_PARAMETERS, "text[]")


class Operation(StrEnum):
    """What `weproxy.answer` computes, and the searches that have functions of their own."""

    SIMILARITY = "similarity"
    KNN = "knn"
    NEAREST = "nearest"  # like KNN, but it may return the query
    KNN_IN = "knn_in"
    MOST_SIMILAR = "most_similar"
    COS_ADD = "3cosadd"
    COS_ADD_IN = "3cosadd_in"
    COS_MUL = "3cosmul"
    PAIR_DIRECTION = "pair_direction"
    NEAREST_ROWS = "nearest_rows"  # see 06_narrowing.sql
    JOIN = "join"  # see 07_joins.sql


@dataclass(frozen=True)
class Function:
    name: str  # in schema weproxy
    parameters: tuple[str, ...]
    operation: Operation | None = None  # None: it searches nothing
    columns: Mapping[str, str | None] = field(default_factory=dict)  # each with the parameter that its text comes from
    plan: str | None = None  # the plan that the function's name fixes, if any
    verify: int | None = None  # unless the call says otherwise
    optional: tuple[str, ...] = ()  # parameters that may follow by position
    gives_score: bool = False

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """The parameters that have a context, in the order of `contexts`."""
        return tuple(parameter for parameter in self.parameters if parameter not in _NOT_TEXTS)

    @property
    def context_count(self) -> int:
        return 2 if self.operation is Operation.NEAREST_ROWS else len(self.texts)

    @cached_property
    def set_parameter(self) -> str | None:
        is_searched_in = self.parameters[-1] in SET_PARAMETERS and self.operation is not Operation.JOIN
        return self.parameters[-1] if is_searched_in else None

    @property
    def usage(self) -> str:
        typed = (f"{name} {_TYPES.get(name, 'text')}" for name in self.parameters)
        return f"{self.name}({', '.join(typed)})"


_ABC = ("a", "b", "c")
_PAIRS = {"query": "qs", "target": "set", "similarity": None}
FUNCTIONS = {
    function.name: function
    for function in (
        Function("cosine_similarity", ("a", "b"), Operation.SIMILARITY, gives_score=True),
        Function("knn", ("q", "k"), Operation.KNN, {"word": "q", "similarity": None}),
        Function("knn_in", ("q", "k", "set"), Operation.KNN_IN, {"word": "set", "similarity": None}),
        Function("most_similar", ("q", "set"), Operation.MOST_SIMILAR, {"word": "set", "similarity": None}),
        Function("knn_batch", ("qs", "k"), Operation.KNN, {"query": "qs", "target": "qs", "similarity": None}),
        Function("knn_join", ("qs", "k", "set"), Operation.KNN_IN, _PAIRS),
        Function("groups", ("tokens", "labels"), Operation.KNN_IN, {"token": "tokens", "grouptoken": "labels"}),
        Function("analogy", _ABC, Operation.COS_ADD),
        Function("analogy_3cosadd", _ABC, Operation.COS_ADD),
        Function("analogy_3cosmul", _ABC, Operation.COS_MUL),
        Function("analogy_pair_direction", _ABC, Operation.PAIR_DIRECTION),
        Function("analogy_in", (*_ABC, "set"), Operation.COS_ADD_IN),
        Function("fuzzy_join", ("qs", "set"), Operation.JOIN, _PAIRS, optional=("one_to_one", "min_similarity")),
        Function(
            "duplicates", ("set", "min_similarity"), Operation.JOIN, {"word": "set", "other": "set", "similarity": None}
        ),
        Function("cluster", ("tokens", "k"), columns={"word": "tokens", "cluster": None}),
        Function("embed", ("value",)),
        Function("centroid", ("tokens",)),
        Function("axis_score", ("value", "axis"), gives_score=True),
        Function("certainty", ("similarity",), optional=("candidates",), gives_score=True),
    )
}
_NEAREST = replace(FUNCTIONS["knn"], operation=Operation.NEAREST)
_NEAREST_BATCH = replace(FUNCTIONS["knn_batch"], operation=Operation.NEAREST)
FUNCTIONS |= {  # FREDDY's names
    name: replace(function, name=name, plan=plan, verify=verify)
    for name, function, plan, verify in (
        ("k_nearest_neighbour", _NEAREST, "exact", None),
        ("k_nearest_neighbour_pq", _NEAREST, "pq", 0),
        ("k_nearest_neighbour_pq_pv", _NEAREST, "pq", None),
        ("k_nearest_neighbour_ivfadc", _NEAREST, "ivfadc", 0),
        ("k_nearest_neighbour_ivfadc_pv", _NEAREST, "ivfadc", None),
        ("k_nearest_neighbour_ivfadc_batch", _NEAREST_BATCH, "ivfadc", 0),
        ("knn_in_exact", FUNCTIONS["knn_in"], "exact", None),
        ("knn_in_pq", FUNCTIONS["knn_in"], "pq", 0),
        ("analogy_3cosadd_in", FUNCTIONS["analogy_in"], "exact", None),
        ("analogy_3cosadd_in_pq", FUNCTIONS["analogy_in"], "pq", None),
        ("analogy_3cosadd_pq", FUNCTIONS["analogy"], "pq", None),
        ("analogy_3cosadd_ivfadc", FUNCTIONS["analogy"], "ivfadc", None),
    )
}
FUNCTIONS["grouping"] = FUNCTIONS["groups"]  # only in FROM; elsewhere it is Postgres's GROUPING

# Only binding writes calls of these.
INNER_FUNCTIONS = {
    function.name: function
    for function in (
        Function(
            "nearest_rows",
            ("q", "k", "skipped", "is_filtered", "source_id", "step"),
            Operation.NEAREST_ROWS,
            {"sure": None, "keys": None},
        ),
        Function("similar_pairs", ("qs", "set", "min_similarity"), Operation.JOIN, _PAIRS),
    )
}

# Other names for result columns: the columns that each may stand for, and how it is computed from one.
COLUMN_SYNONYMS = {
    "term": (("word", "token", "target"), "{}"),
    "word": (("target",), "{}"),
    "score": (("similarity",), "{}"),
    "squaredistance": (("similarity",), "(2::real - 2::real * {})"),
    "similarity": (("grouptoken",), "{}"),  # the binder puts a call in place of the column
    "groupterm": (("grouptoken",), "{}"),
}

_NAME_BEFORE_BRACKET = re.compile(rb'(?:%b)"?\s*(?:\(|/\*|--|[/-]?\Z)' % "|".join(FUNCTIONS).encode())


def may_call(lower_case: bytes) -> bool:
    """A cheap test that is true for any piece of SQL that has a word operation's name, in any client encoding."""
    return _NAME_BEFORE_BRACKET.search(lower_case) is not None
