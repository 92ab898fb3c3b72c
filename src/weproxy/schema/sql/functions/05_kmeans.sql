-- Spherical k-means that gives the same answer every time: its random numbers are hashes.

-- Up to k starting centres, by k-means++.
CREATE OR REPLACE FUNCTION weproxy.seed_centres(units @vector@[], k bigint, seed integer) RETURNS @vector@[]
LANGUAGE plpgsql IMMUTABLE @search_path@ AS $$
DECLARE
  gaps float8[] := array_fill(2, ARRAY[cardinality(units)]);  -- to the nearest centre so far
  centres vector[] := '{}';
  centre vector;
BEGIN
  WHILE cardinality(centres) < k LOOP
    -- The least of -ln(uniform) / weight is a draw in proportion to weight.
    SELECT unit INTO centre FROM unnest(units, gaps) WITH ORDINALITY AS point (unit, gap, i)
    WHERE gap > 1e-6
    ORDER BY -ln((hashint8extended(i, seed * 1000003 + cardinality(centres)) & 16777215 | 1) / 16777216.0::float8) / gap, i
    LIMIT 1;
    EXIT WHEN NOT FOUND;
    centres := array_append(centres, centre);
    gaps := ARRAY(SELECT least(gap, unit <=> centre) FROM unnest(units, gaps) AS point (unit, gap));
  END LOOP;
  RETURN centres;
END $$;

-- A cluster label for each unit vector. Small inputs get the best of several starts.
CREATE OR REPLACE FUNCTION weproxy.kmeans(units @vector@[], k bigint) RETURNS integer[]
LANGUAGE plpgsql IMMUTABLE STRICT @search_path@ AS $$
DECLARE
  starts integer := greatest(1, least(30, 20000 / cardinality(units) / k));
  centres vector[];
  labels integer[];
  previous integer[];
  spread float8;
  best_labels integer[];
  best_spread float8 := 'Infinity';
BEGIN
  FOR seed IN 1 .. starts LOOP
    centres := weproxy.seed_centres(units, k, seed);
    previous := NULL;
    FOR round IN 1 .. 50 LOOP
      SELECT array_agg(label ORDER BY i), sum(distance) INTO labels, spread
      FROM unnest(units) WITH ORDINALITY AS point (unit, i), LATERAL (
        SELECT label::integer, unit <=> centre AS distance FROM unnest(centres) WITH ORDINALITY AS c (centre, label)
        ORDER BY distance, label LIMIT 1) nearest;
      EXIT WHEN labels = previous;
      previous := labels;
      centres := ARRAY(SELECT avg(unit ORDER BY i) FROM unnest(units, labels) WITH ORDINALITY AS point (unit, label, i)
                       GROUP BY label ORDER BY label);
    END LOOP;
    IF spread < best_spread OR seed = 1 THEN
      best_spread := spread;
      best_labels := labels;
    END IF;
  END LOOP;
  RETURN best_labels;
END $$;
