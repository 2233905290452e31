-- Outcome model: each target row splits into a case and a non-case by its predicted risk.
SELECT t * mu AS m1,
       t * (1 - mu) AS m0
FROM weights
