-- Regression with a log link, of a response that is positive.
-- From a linear predictor: the mean, its slope, and the loss that the fit minimises.
SELECT EXP(bounded) AS mean,
       mu AS variance,
       EXP(bounded) - y - y * (eta - LN(y)) AS loss
FROM predictors
