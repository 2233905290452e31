-- Mean absolute error.
SELECT SUM(m1 * (1 - g) + m0 * g) / NULLIF(SUM(t), 0) AS mae
FROM masses
