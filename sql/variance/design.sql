-- The design variance of a sum of influence values, for each sample.
-- `sizes` counts all the units of a stratum (n), those outside the domain too, and gives the share
-- of its population that was not sampled. A row of frequency f is f units.
WITH strata AS (
  SELECT s, stratum, SUM(z) AS total, SUM(z * z / f) AS squares
  FROM units
  GROUP BY s, stratum
)
SELECT s, SUM((squares - total * total / n) * unsampled * n / NULLIF(n - 1, 0)) AS variance
FROM strata JOIN sizes USING (s, stratum)
GROUP BY s
