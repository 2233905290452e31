-- Weighting: each source row counts r times, with the outcome that it had.
SELECT r * COALESCE(y, 0) AS m1,
       r * (1 - COALESCE(y, 0)) AS m0
FROM weights
