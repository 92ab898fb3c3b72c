-- No stored object calls these: they served only the proxy.
DROP FUNCTION IF EXISTS
  weproxy.hint, weproxy.compute, weproxy.current_view, weproxy.describe, weproxy.survey, weproxy.confirm,
  weproxy.survey_columns, weproxy.leave_shortlists, weproxy.shortlists, weproxy.shortlists_setting, weproxy.shortlist,
  weproxy.suspend_jit, weproxy.lacks_hint, weproxy.leave_hint, weproxy.shape;

-- What weproxy.guard leaves in a plan: those parts of a table's signature that can change without a new plan.
CREATE TYPE weproxy.guard AS (relation regclass, triggers oid[], trigger_versions xid[], log_files oid[]);

-- The mirror versions that lack no change which the reader sees. Like Postgres's own statistics, this tells any role
-- that a table has been written to, and no more. weproxy.unseen says why each condition is needed.
CREATE VIEW weproxy.current_versions AS
SELECT token FROM weproxy.mirror_versions v
WHERE xmin = xid::xid
  AND NOT EXISTS (SELECT FROM weproxy.change_logs
                  WHERE space = v.space AND of_vectors AND trimmed >= pg_snapshot_xmin(snapshot))
  AND NOT EXISTS (SELECT FROM weproxy.changes c
                  WHERE space = v.space AND of_vectors AND c.xid >= pg_snapshot_xmax(snapshot) OFFSET 0)
  AND NOT EXISTS (SELECT FROM weproxy.changes c
                  WHERE space = v.space AND of_vectors AND c.xid = ANY (ARRAY(SELECT pg_snapshot_xip(snapshot))) OFFSET 0);
GRANT SELECT ON weproxy.current_versions TO PUBLIC;

CREATE TRIGGER renew_version AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON weproxy.context_columns
EXECUTE FUNCTION weproxy.renew_rules_version();
ALTER TABLE weproxy.context_columns ENABLE ALWAYS TRIGGER renew_version;
