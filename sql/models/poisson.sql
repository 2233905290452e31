-- Regression with a log link, of a response that is 0 or more.
-- From a linear predictor: the mean, its slope, and the loss that the fit minimises.
SELECT EXP(bounded) AS mean,
       mu AS variance,
       EXP(bounded) - y - y * (eta - LN(CASE WHEN y > 0 THEN y ELSE 1 END)) AS loss
FROM predictors
