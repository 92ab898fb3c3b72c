"""Searchable forms of a table of vectors. They know rows by number, and nothing of keys or Postgres."""
