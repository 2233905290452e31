-- A finite population: each source row stands for itself, and the survey's rows for all the others.
SELECT CASE WHEN in_source THEN f WHEN in_target THEN f * (w - sources / targets) ELSE 0 END AS t
FROM stack
