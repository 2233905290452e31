-- The mean outcome: a risk, if the outcome is binary.
SELECT SUM(m1) / NULLIF(SUM(t), 0) AS mean
FROM masses
