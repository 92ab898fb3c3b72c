"""Everything that lives in Postgres: the schema, spaces, and the mirrors that follow them."""
