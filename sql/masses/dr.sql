-- Doubly robust: the outcome model's masses, corrected by weighted residuals.
-- A mass can be negative. Wherever y is NULL, r is 0.
SELECT t * mu + r * (COALESCE(y, 0) - mu) AS m1,
       t * (1 - mu) - r * (COALESCE(y, 0) - mu) AS m0
FROM weights
