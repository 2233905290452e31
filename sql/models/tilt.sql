-- The exponential tilt: unseen outcomes have the source's density times exp(eta q(y)), rescaled.
-- `s` is the mean of that factor given the covariates. For a binary outcome, with `rise` as the
-- factor of a case less 1, it and the tilted risk follow from mu.
SELECT EXP(eta * (q - origin)) AS factor,
       1 + rise * COALESCE(y, 0) AS binary_factor,
       1 + rise * mu AS s,
       (1 + rise) * mu / s AS risk,
       factor / s AS k
FROM scored
