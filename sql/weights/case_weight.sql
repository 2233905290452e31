-- The case weight: the survey weight, rescaled to mean 1 in its sample, times the frequency.
SELECT f * w * SUM(f) OVER (PARTITION BY s) / SUM(f * w) OVER (PARTITION BY s) AS c
FROM stack
