ALTER TABLE weproxy.contexts
  ADD sense text[],
  ADD min_certainty float8 CHECK (min_certainty BETWEEN 0 AND 1),
  -- See weproxy.calibrated.
  ADD chance float8[], ADD disagreement float8, ADD words bigint,
  ADD digest text;  -- of all in its rule that decides about vectors

-- A copy of other spaces' words. With one source it is a translation, and with several their union.
-- Vectors can be compared if their spaces have the same frame, and a loaded space is its own.
CREATE TABLE weproxy.derived_spaces (
  space integer PRIMARY KEY REFERENCES weproxy.spaces ON DELETE CASCADE,
  frame integer NOT NULL REFERENCES weproxy.spaces,
  sources integer[] NOT NULL
);

-- Where a space's words are to be read, for each frame that they can be had in.
CREATE VIEW weproxy.readings AS
SELECT id AS space, coalesce(frame, id) AS frame, id AS reading
FROM weproxy.spaces LEFT JOIN weproxy.derived_spaces ON space = id
UNION ALL
SELECT sources[1], frame, space FROM weproxy.derived_spaces WHERE cardinality(sources) = 1;

-- The map from the unit vectors of a translation's source to its own vectors.
CREATE TABLE weproxy.translations (
  space integer REFERENCES weproxy.derived_spaces ON DELETE CASCADE,
  dimension integer,
  weights @vector@ NOT NULL,
  shift real NOT NULL,
  PRIMARY KEY (space, dimension)
);

CREATE TABLE weproxy.axes (
  name text PRIMARY KEY,
  space integer NOT NULL REFERENCES weproxy.spaces ON DELETE CASCADE,
  weights @vector@ NOT NULL,
  shift real NOT NULL
);

-- What was asked for, so that it can be computed again. Only the schema's owner reads it.
CREATE TABLE weproxy.adaptations (
  kind text,
  subject text,
  options jsonb NOT NULL,
  summary text NOT NULL DEFAULT '',
  computed_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (kind, subject)
);

-- Apart from weproxy.lexicon, as it tells of the user's tables, and can be thrown away.
CREATE TABLE weproxy.adapted_lexicon (
  context text REFERENCES weproxy.contexts ON DELETE CASCADE,
  value text COLLATE "C",
  embedding @vector@ NOT NULL,
  entries text[] NOT NULL,
  kind text NOT NULL,  -- the last adaptation that changed it
  note text NOT NULL,
  PRIMARY KEY (context, value)
);

-- The columns that a context's adapted rows tell of.
CREATE TABLE weproxy.adapted_from (
  context text REFERENCES weproxy.contexts ON DELETE CASCADE,
  schema_name name,
  table_name name,
  column_name name,
  PRIMARY KEY (context, schema_name, table_name, column_name)
);

CREATE FUNCTION weproxy.may_read_all(schema_name name, table_name name, column_name name) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid JOIN pg_attribute ON attrelid = c.oid
    WHERE (nspname, relname, attname) = (schema_name, table_name, column_name) AND has_schema_privilege(n.oid, 'USAGE')
      AND has_column_privilege(attrelid, attnum, 'SELECT') AND NOT row_security_active(attrelid)
      AND relkind IN ('r', 'p', 'm'));  -- a view may show each role other rows
END $$;
GRANT EXECUTE ON FUNCTION weproxy.may_read_all TO PUBLIC;

-- The contexts whose adapted rows are hidden from the current role.
CREATE VIEW weproxy.closed_contexts AS
SELECT context FROM weproxy.adapted_from
WHERE row_security_active('weproxy.adapted_lexicon'::regclass)
  AND NOT weproxy.may_read_all(schema_name, table_name, column_name);

-- Whatever was worked out under one version holds for every role that sees the same.
CREATE VIEW weproxy.rules_seen AS
SELECT concat(version, ARRAY(SELECT DISTINCT context FROM weproxy.closed_contexts ORDER BY 1)) AS version
FROM weproxy.rules_version;

-- Of the rows for one value, that with the lowest precedence counts.
CREATE VIEW weproxy.whole_lexicon WITH (security_invoker) AS
SELECT context, value, embedding, entries, CASE WHEN alias_of IS NULL THEN 1 ELSE 3 END AS precedence,
       CASE WHEN alias_of IS NULL THEN 'lexicon' ELSE 'alias' END AS kind, 'stands for ' || alias_of AS note
FROM weproxy.lexicon
UNION ALL
SELECT context, value, embedding, entries, 2, kind, note FROM weproxy.adapted_lexicon;

CREATE TRIGGER renew_version AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON weproxy.adapted_lexicon
EXECUTE FUNCTION weproxy.renew_rules_version();
CREATE TRIGGER renew_version AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON weproxy.translations
EXECUTE FUNCTION weproxy.renew_rules_version();
ALTER TABLE weproxy.adapted_lexicon ENABLE ALWAYS TRIGGER renew_version;
ALTER TABLE weproxy.translations ENABLE ALWAYS TRIGGER renew_version;

ALTER TABLE weproxy.adapted_lexicon ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON weproxy.adapted_lexicon FOR SELECT USING (
  context IN (SELECT c.name FROM weproxy.contexts c JOIN weproxy.readable_spaces s ON s.id = c.space)
  AND context NOT IN (SELECT context FROM weproxy.closed_contexts));
ALTER TABLE weproxy.translations ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON weproxy.translations FOR SELECT USING (space IN (SELECT id FROM weproxy.readable_spaces));
ALTER TABLE weproxy.axes ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON weproxy.axes FOR SELECT USING (space IN (SELECT id FROM weproxy.readable_spaces));
GRANT SELECT ON weproxy.derived_spaces, weproxy.readings, weproxy.translations, weproxy.axes, weproxy.adapted_lexicon,
  weproxy.closed_contexts, weproxy.rules_seen, weproxy.whole_lexicon TO PUBLIC;

-- Inner functions whose signatures change.
DROP FUNCTION IF EXISTS weproxy.space_table, weproxy.terms, weproxy.given_terms, weproxy.rank;
