-- The mean outcome over the mean prediction.
SELECT SUM(m1) / NULLIF(SUM(t * g), 0) AS oe_ratio
FROM masses
