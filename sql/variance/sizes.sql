-- The number of units in each stratum, and the share of its population that was not sampled.
-- `fpc` is the number of units in the stratum's population or, if at most 1, the sampled share.
SELECT s, stratum, SUM(f) AS n,
       CASE WHEN MAX(fpc) > 1 THEN 1 - SUM(f) / MAX(fpc) ELSE 1 - MAX(fpc) END AS unsampled
FROM sampled
GROUP BY s, stratum
