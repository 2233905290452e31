-- The design variance of a sum of influence values, for each sample.
-- `sizes` counts all the units of a stratum (n), those outside the domain too, and gives the share
-- of its population that was not sampled. A row of frequency f is f units.
-- `fourth_powers` tells how few units the variance rests on. Its guard is against underflow.
WITH strata AS (
  SELECT s, stratum, SUM(z) AS total, SUM(z * z / f) AS squares,
         SUM(CASE WHEN ABS(z) > 1e-60 THEN z * z / f * (z * z / f) / f ELSE 0 END) AS fourths
  FROM units
  GROUP BY s, stratum
)
SELECT s, SUM((squares - total * total / n) * unsampled * n / NULLIF(n - 1, 0)) AS variance,
       SUM(fourths) AS fourth_powers
FROM strata JOIN sizes USING (s, stratum)
GROUP BY s
