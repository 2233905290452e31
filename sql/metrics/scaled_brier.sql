-- The share of the outcome's variance that the predictions remove.
-- For a continuous outcome, `squares` is its mean squared distance from any fixed `origin`.
SELECT 1 - mse / NULLIF(mean * (1 - mean), 0) AS scaled_brier,
       1 - mse / NULLIF(squares - (mean - origin) * (mean - origin), 0) AS r_squared
FROM estimates
