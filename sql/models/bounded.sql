-- The log odds, kept where a double can tell the probability from 0 and 1.
SELECT CASE WHEN eta > 36 THEN 36 WHEN eta < -36 THEN -36 ELSE eta END AS bounded
FROM predictors
