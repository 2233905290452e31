-- A variable's mean in the target and in the source arm, before and after weighting.
-- `own` is the case weight on the source arm's rows. Differences are in the target's standard
-- deviations, whose variance is taken about `target_mean` from the first column.
SELECT SUM(t * x) / NULLIF(SUM(t), 0) AS target_mean,
       SUM(own * x) / NULLIF(SUM(own), 0) AS source_mean,
       SUM(r * x) / NULLIF(SUM(r), 0) AS weighted_mean,
       (compared - target_mean)
       / NULLIF(SQRT(SUM(t * (x - target_mean) * (x - target_mean)) / SUM(t)), 0) AS smd
FROM weights
