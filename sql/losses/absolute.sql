-- Absolute error of a continuous outcome.
SELECT ABS(y - g) AS loss
FROM scored
