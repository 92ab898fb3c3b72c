"""Seeded fuzzing of the rewriter."""

import random
import re
from contextlib import suppress

import pytest

from tests.support.grammar import SEEDS, generated, mutated
from tests.support.parameters import with_parameters
from weproxy.errors import NotAccelerated, StatementError
from weproxy.operators.words.binding import bind
from weproxy.sql.catalog import Catalog, Relation
from weproxy.sql.functions import COLUMN_SYNONYMS, FUNCTIONS
from weproxy.sql.lexer import Kind, Unterminated, tokenize
from weproxy.sql.query import parse_query
from weproxy.sql.shape import shape_of
from weproxy.sql.statement import read_statements

MOVIES = {"id": None, "title": "films", "year": None, "director": None, "genre": None, "keyword": None}
CATALOG = Catalog(
    {'"movies"': Relation({**MOVIES, "keywords": None}), '"fruit"': Relation({"name": None, "colour": "narrow"})},
    volatile=frozenset({"random"}),
    visible=frozenset(),
    ruled=frozenset({"title", "colour"}),
)

BLANKS = [" ", "  ", "\t", "\r\n", " /* knn('a', 1) /* ' */ */ ", ' -- " $$\n']


def parsed(statement):
    with suppress(NotAccelerated):
        return parse_query(shape_of(statement.query))


def rewritten(sql):
    """(statement, binding, spliced text) for each statement that has calls."""
    for statement in read_statements(sql):
        if statement.query and (query := parsed(statement)) and query.calls:
            binding = bind(query, CATALOG, frozenset(), 7)
            yield statement, binding, binding.edits.on_text(statement)


def tokens_to_keep(tokens):
    """All but the names of functions, and synonyms with what qualifies them."""
    kept = []
    for token in tokens:
        if token.name in COLUMN_SYNONYMS:
            while kept[-1:] == ["."]:
                del kept[-2:]
        elif token.name not in FUNCTIONS:
            kept.append(token.text)
    return kept


def assert_faithful(sql, statement, binding, spliced):
    remaining = iter(token.text for token in tokenize(spliced.text))
    assert all(text in remaining for text in tokens_to_keep(statement.tokens)), spliced.text
    token_starts = {token.start for token in statement.tokens}
    for position, character in enumerate(spliced.text):
        source = spliced.source_of(position)
        assert statement.offset <= source < statement.offset + len(statement.text)
        assert sql[source] == character or source in token_starts
    for probes in filter(None, (call.probes for call in binding.calls)):
        for template in filter(None, (probes.narrow, probes.wide, probes.shared_set)):
            assert tokenize(template.fill(statement.query, dict.fromkeys([0, *template.parameters], "1")))


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_text_is_refused_or_rewritten_faithfully(seed, caplog):
    chance, bound = random.Random(seed), 0
    for _ in range(300):
        sql, _ = with_parameters(generated(chance, "statement"), lambda: chance.random() < 0.2)
        print(ascii(sql := mutated(chance, sql)))
        try:
            results = list(rewritten(sql))
        except (Unterminated, StatementError):
            continue
        for result in results:
            assert_faithful(sql, *result)
        bound += bool(results)
        assert not caplog.records
    assert bound > 25


@pytest.mark.parametrize("seed", SEEDS)
def test_blanks_comments_and_case_do_not_change_the_bound_tokens(seed):
    def bound_tokens(sql):
        try:
            return [[token.text for token in tokenize(spliced.text)] for _, _, spliced in rewritten(sql)]
        except StatementError as error:
            return error.message

    chance = random.Random(seed)
    for _ in range(60):
        print(sql := generated(chance, "statement"))
        respelled = "".join(
            (chance.choice([str.upper, str.title])(token.text) if token.kind is Kind.WORD else token.text)
            + chance.choice(BLANKS)
            for token in tokenize(sql)
        )
        assert bound_tokens(respelled) == bound_tokens(sql) != []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_parameter_is_bound_and_probed_like_a_constant(seed, caplog):
    def bound(sql, constants=()):
        def constant(parameter):
            return constants[number - 3] if (number := int(parameter[1])) >= 3 else parameter[0]

        try:
            return [
                (re.sub(r"\$(\d+)", constant, spliced.text), [call.reason for call in binding.calls])
                for _, binding, spliced in rewritten(sql)
            ]
        except StatementError as error:
            return error.message

    chance = random.Random(seed)
    for _ in range(60):
        sql = generated(chance, "statement")
        for is_chosen in (lambda: True, lambda: chance.random() < 0.3):
            varied, constants = with_parameters(sql, is_chosen, first=3)
            print(varied)
            assert bound(varied, constants) == bound(sql) != []
    assert not caplog.records
