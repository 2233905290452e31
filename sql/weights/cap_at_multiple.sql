-- The cap of `trim=`: a multiple of the arm's mean weight, in each group.
SELECT CASE WHEN SUM(people) OVER (PARTITION BY grp) > 0
            THEN multiple * SUM(r) OVER (PARTITION BY grp) / SUM(people) OVER (PARTITION BY grp)
            ELSE 0 END AS cap
FROM weights
