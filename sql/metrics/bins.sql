-- The mean outcome and the mean prediction in a bin of predictions, which is closed on the right.
-- `c` is the mass of cases and non-cases together.
SELECT g > low AND g <= high AS inside,
       SUM(CASE WHEN inside THEN m1 ELSE 0 END)
       / NULLIF(SUM(CASE WHEN inside THEN c ELSE 0 END), 0) AS observed,
       SUM(CASE WHEN inside THEN t * g ELSE 0 END)
       / NULLIF(SUM(CASE WHEN inside THEN t ELSE 0 END), 0) AS predicted
FROM masses
