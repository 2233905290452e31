-- Mean negative log likelihood.
SELECT -SUM(m1 * LN(g) + m0 * LN(1 - g)) / NULLIF(SUM(t), 0) AS log_loss
FROM masses
