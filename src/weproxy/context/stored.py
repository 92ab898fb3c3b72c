"""Read the database's contexts back as rules."""

from weproxy.context.rules import FOR_WORD_VECTORS, FOR_WORDS, Context
from weproxy.postgres.upstream import Connection

_CONTEXTS = """
    SELECT c.name, is_attached, jsonb_strip_nulls(to_jsonb(c)) || jsonb_build_object(
      'space', ARRAY(
        SELECT name FROM unnest(CASE WHEN cardinality(sources) > 1 THEN sources ELSE ARRAY[c.space] END)
        WITH ORDINALITY AS listed (id, place) JOIN weproxy.spaces USING (id) ORDER BY place),
      'columns', coalesce(columns, '{}'),
      'aliases', coalesce(aliases, '{}'))
    FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space
    LEFT JOIN weproxy.derived_spaces d ON d.space = c.space
    LEFT JOIN (
      SELECT context, array_agg(written ORDER BY written) AS columns FROM (
        SELECT schema_name, table_name, column_name, context FROM weproxy.ruled_columns
        UNION ALL TABLE weproxy.missing_columns) listed,
      concat_ws('.', quote_ident(nullif(schema_name, 'public')), quote_ident(table_name), quote_ident(column_name))
        written
      GROUP BY 1) ruled ON ruled.context = c.name
    LEFT JOIN (
      SELECT context, jsonb_object_agg(value, substr(note, length('stands for ') + 1)) AS aliases
      FROM weproxy.whole_lexicon WHERE kind = 'alias' AND precedence = 3 GROUP BY 1) aliased ON aliased.context = c.name
"""


def stored_contexts(connection: Connection) -> dict[str, Context]:
    """The contexts, with their columns under their present names, and the aliases that the role may read."""
    contexts = {}
    for name, is_attached, row in connection.execute(_CONTEXTS):
        unused = FOR_WORDS if is_attached else FOR_WORD_VECTORS if "model" in row else frozenset()
        keys = Context.model_fields.keys() - unused
        contexts[name] = Context.model_construct(**{key: row[key] for key in keys & row.keys()})
    return contexts
