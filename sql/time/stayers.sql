-- Scales the weights of those who stay to the end, so that all the weights add up to the target.
-- The stayers may be few, and their weights large. To scale every row, as weights/normalize.sql
-- does, would pass that noise on to the events. That is left for where the events outweigh the target.
SELECT CASE WHEN staying > 0 AND target > leaving
            THEN CASE WHEN stays THEN (target - leaving) / staying ELSE 1 END
            WHEN staying + leaving > 0 THEN target / (staying + leaving)
            ELSE 0 END AS factor,
       SUM(CASE WHEN stays THEN r ELSE 0 END) OVER (PARTITION BY grp) AS staying,
       SUM(CASE WHEN stays THEN 0 ELSE r END) OVER (PARTITION BY grp) AS leaving,
       SUM(t) OVER (PARTITION BY grp) AS target
FROM weights
