-- The attached columns of partitioned tables that have foreign partitions. They have no triggers, log or mirror.
CREATE TABLE weproxy.sharded_columns (
  relation regclass,
  vector_column name,
  PRIMARY KEY (relation, vector_column)
);
GRANT SELECT ON weproxy.sharded_columns TO PUBLIC;
