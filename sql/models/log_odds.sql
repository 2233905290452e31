-- A predicted risk on the scale on which it enters a nuisance model.
-- Risks of exactly 0 and 1 take the log odds `lowest` and `highest`, just past all others.
SELECT CASE WHEN g <= 0 THEN lowest WHEN g >= 1 THEN highest ELSE LN(g / (1 - g)) END AS log_odds
FROM stack
