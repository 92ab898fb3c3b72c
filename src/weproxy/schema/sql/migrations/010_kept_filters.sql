DROP FUNCTION IF EXISTS weproxy.compare, weproxy.guard, weproxy.shortlist;

-- As weproxy.current_versions, for the log of changes to other columns than the key and the vector.
CREATE VIEW weproxy.versions_current_in_other_columns AS
SELECT token FROM weproxy.mirror_versions v
WHERE NOT EXISTS (SELECT FROM weproxy.change_logs
                  WHERE space = v.space AND NOT of_vectors AND trimmed >= pg_snapshot_xmin(snapshot))
  AND NOT EXISTS (SELECT FROM weproxy.changes c
                  WHERE space = v.space AND NOT of_vectors AND c.xid >= pg_snapshot_xmax(snapshot) OFFSET 0)
  AND NOT EXISTS (SELECT FROM weproxy.changes c
                  WHERE space = v.space AND NOT of_vectors AND c.xid = ANY (ARRAY(SELECT pg_snapshot_xip(snapshot))) OFFSET 0);
GRANT SELECT ON weproxy.versions_current_in_other_columns TO PUBLIC;
