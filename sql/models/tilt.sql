-- The exponential tilt: unseen outcomes have the source's density times exp(eta q(y)), rescaled.
-- `s` is the mean of that factor given the covariates. For a binary outcome, with `rise` as the
-- factor of a case less 1, it and the tilted risk follow from mu, and the weighted residual is the
-- plain one, `error`, times the slope of that risk.
SELECT EXP(eta * (q - origin)) AS factor,
       1 + rise * y AS binary_factor,
       1 + rise * mu AS s,
       (1 + rise) * mu / s AS risk,
       factor / s AS k,
       k * (y - tilted) AS residual,
       (1 + rise) * error / (s * s) AS binary_residual
FROM scored
