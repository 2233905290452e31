-- Refuses a target row that nobody in the source arm can stand in for.
SELECT CASE WHEN s = 0 AND (SUM(people) OVER (PARTITION BY grp) = 0
                            OR uses_cells AND SUM(people) OVER (PARTITION BY cell) = 0)
            THEN ERROR('Positivity fails: a cell or subgroup of the target has no source row in this arm. Use fewer or coarser covariates, or give the models.')
            ELSE s = 0 END AS in_target
FROM stack
