"""A self-contained trial: a private Postgres, real word vectors and sample tables."""
