-- What a proxy needs to encode a space's rows, and to know how well a search of them does. It holds no row's codes.
CREATE TABLE weproxy.indexes (
  identity uuid PRIMARY KEY DEFAULT gen_random_uuid(),  -- new with each build; names the cache files
  space integer NOT NULL REFERENCES weproxy.spaces ON DELETE CASCADE,
  name text NOT NULL,
  kind text NOT NULL,
  options jsonb NOT NULL,     -- the parameters that were asked for
  parameters jsonb NOT NULL,  -- all of them
  model bytea NOT NULL,       -- numpy's .npz
  curves jsonb NOT NULL,
  words bigint NOT NULL,      -- the space's rows at the time
  witnesses jsonb NOT NULL,   -- digests of a sample of them
  built_at timestamptz NOT NULL DEFAULT now(),
  UNIQUE (space, name)
);
ALTER TABLE weproxy.indexes ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON weproxy.indexes FOR SELECT USING (space IN (SELECT id FROM weproxy.readable_spaces));
GRANT SELECT ON weproxy.indexes TO PUBLIC;

ALTER TABLE weproxy.contexts ADD plan text, ADD probes bigint CHECK (probes >= 1), ADD verify bigint CHECK (verify >= 0);

-- Inner functions whose signatures change.
DROP FUNCTION IF EXISTS weproxy.context_names, weproxy.answer, weproxy.answer_each;
