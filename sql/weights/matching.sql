-- Each target row gives its weight t to the source rows whose score is nearest, in its group.
-- Source rows with one score share it by their case weights, `own`. The result is a multiple of those.
WITH sources AS (
  SELECT grp, score, SUM(own) AS own FROM scored WHERE own > 0 GROUP BY grp, score
), places AS (
  -- A score takes the target rows up to halfway to the next. Scores are below 2.
  SELECT grp, score, own, ROW_NUMBER() OVER (PARTITION BY grp ORDER BY score) AS place,
         COALESCE((score + LEAD(score) OVER (PARTITION BY grp ORDER BY score)) / 2, 2) AS edge
  FROM sources
), marks AS (
  SELECT grp, edge AS score, 1 AS is_edge, 0 AS t FROM places
  UNION ALL
  SELECT grp, score, 0 AS is_edge, t FROM scored WHERE t > 0
), takers AS (
  SELECT grp, t,
         1 + SUM(is_edge) OVER (PARTITION BY grp ORDER BY score, is_edge ROWS UNBOUNDED PRECEDING) AS place
  FROM marks
), given AS (
  SELECT grp, place, SUM(t) AS t FROM takers GROUP BY grp, place
), shares AS (
  SELECT grp, score, t / own AS value FROM places JOIN given USING (grp, place)
)
SELECT row_id, value FROM scored JOIN shares USING (grp, score) WHERE own > 0
