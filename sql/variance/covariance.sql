-- The design covariance of several sums of influence values, as rows to be multiplied out.
-- It is the sum of weight * z * z' over these rows: the units, less their strata's totals.
-- design.sql gives its diagonal.
WITH factors AS (
  SELECT s, stratum, n, COALESCE(CAST(unsampled AS DOUBLE PRECISION) / NULLIF(n - 1, 0), 0) AS share
  FROM sizes
), strata AS (
  SELECT s, stratum, SUM(z) AS z FROM units GROUP BY s, stratum
)
SELECT share * n / f AS weight, z FROM units JOIN factors USING (s, stratum)
UNION ALL
SELECT -share AS weight, z FROM strata JOIN factors USING (s, stratum)
