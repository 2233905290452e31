-- Mean squared error: the Brier score.
SELECT SUM(m1 * (1 - g) * (1 - g) + m0 * g * g) / NULLIF(SUM(t), 0) AS mse
FROM masses
