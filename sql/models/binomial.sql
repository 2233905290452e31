-- Logistic regression.
-- From a linear predictor: the mean, its slope, and the loss that the fit minimises.
-- `bounded` comes from bounded.sql. The loss is written so that nothing overflows.
SELECT 1 / (1 + EXP(-bounded)) AS mean,
       mu * (1 - mu) AS variance,
       LN(1 + EXP(-ABS(bounded))) + (eta + ABS(eta)) / 2 - y * eta AS loss
FROM predictors
