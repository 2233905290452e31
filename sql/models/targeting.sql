-- The outcome and its model on the scale where TMLE moves them, and the way back.
-- `low` and `high` bound the outcome. `margin` keeps a prediction off those bounds.
SELECT (y - low) / (high - low) AS scaled,
       LN(CASE WHEN mu < margin THEN margin / (1 - margin)
               WHEN mu > 1 - margin THEN (1 - margin) / margin
               ELSE mu / (1 - mu) END) AS log_odds,
       low + (high - low) * mu AS unscaled
FROM scored
