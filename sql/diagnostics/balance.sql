-- A variable in one weighted group, and against another.
-- `size`, `total` and `squares` are the sums of w, w x and w x x; `ess` is the effective size.
-- `scale` is a variance before weighting: the target's, or for two arms their `pooled` one.
SELECT total / NULLIF(size, 0) AS mean,
       CASE WHEN squares / NULLIF(size, 0) <= mean * mean * (1 + 1e-13) THEN 0
            ELSE (squares / NULLIF(size, 0) - mean * mean) * ess / NULLIF(ess - 1, 0) END AS variance,
       (variance + other_variance) / 2 AS pooled,
       (mean - other_mean) / NULLIF(SQRT(scale), 0) AS smd,
       variance / NULLIF(other_variance, 0) AS variance_ratio,
       SQRT(variance / ess + other_variance / other_ess) AS std_error
FROM sums
