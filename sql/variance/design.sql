-- The design variance of a sum of influence values, for each sample.
-- `sizes` counts all the units of a stratum (n), those outside the domain too, and gives the share
-- of its population that was not sampled. A row of frequency f is f units.
-- `fourth_powers` tells how few units the variance rests on. Its guard is against underflow.
WITH powers AS (
  SELECT s, stratum, f, z, z * z / f AS square FROM units
), strata AS (
  SELECT s, stratum, SUM(z) AS total, SUM(square) AS squares,
         SUM(CASE WHEN square > 1e-120 THEN square * square / f ELSE 0 END) AS fourths
  FROM powers
  GROUP BY s, stratum
), spreads AS (
  SELECT s, (squares - total * total / n) * unsampled * n / NULLIF(n - 1, 0) AS spread, fourths
  FROM strata JOIN sizes USING (s, stratum)
)
SELECT s, SUM(spread) AS variance, SUM(fourths) AS fourth_powers FROM spreads GROUP BY s
