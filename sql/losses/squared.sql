-- Squared error of a continuous outcome, and what the outcome model expects of it.
SELECT (y - g) * (y - g) AS loss,
       (mu - g) * (mu - g) + residual_variance AS expected
FROM scored
