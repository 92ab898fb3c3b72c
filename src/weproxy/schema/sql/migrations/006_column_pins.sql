-- What the column names in weproxy.context_columns and weproxy.adapted_from stood for, so that a rename can be followed.
-- `relation` is no regclass, which would fail the restore of a dump that leaves the table out.
CREATE TABLE weproxy.column_pins (
  schema_name name,
  table_name name,
  column_name name,
  cluster bigint,  -- a restore renumbers tables and columns, so the next two hold only in this one
  relation oid NOT NULL,
  number smallint NOT NULL,
  siblings name[] NOT NULL,    -- all columns of the table
  lookalikes text[] NOT NULL,  -- the other tables that resembled it
  PRIMARY KEY (schema_name, table_name, column_name)
);
GRANT SELECT ON weproxy.column_pins TO PUBLIC;
