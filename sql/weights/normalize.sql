-- Weights scaled to add up to the target, in each group (Hajek).
SELECT CASE WHEN SUM(r) OVER (PARTITION BY grp) > 0
            THEN r * (SUM(t) OVER (PARTITION BY grp) / SUM(r) OVER (PARTITION BY grp))
            ELSE 0 END AS r
FROM weights
