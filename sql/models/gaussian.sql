-- Linear regression.
-- From a linear predictor: the mean, its slope, and the loss that the fit minimises.
SELECT eta AS mean,
       1 AS variance,
       (y - eta) * (y - eta) / 2 AS loss
FROM predictors
