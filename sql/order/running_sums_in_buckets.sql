-- The same as running_sums.sql, in two levels, so that a cluster can share the work.
-- `bucket` rises with the score. Only the buckets' totals meet in one place.
WITH ties AS (
  SELECT grp, bucket, g, SUM(m) AS m FROM masses GROUP BY grp, bucket, g
), buckets AS (
  SELECT grp, bucket, SUM(m) AS inside FROM ties GROUP BY grp, bucket
), starts AS (
  SELECT grp, bucket,
         SUM(inside) OVER (PARTITION BY grp ORDER BY bucket ROWS UNBOUNDED PRECEDING) - inside AS earlier
  FROM buckets
), running AS (
  SELECT grp, g, m,
         earlier + SUM(m) OVER (PARTITION BY grp, bucket ORDER BY g ROWS UNBOUNDED PRECEDING) AS upto
  FROM ties JOIN starts USING (grp, bucket)
)
SELECT grp, g, upto, upto - m / 2 AS below FROM running
