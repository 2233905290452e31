-- The log odds, kept where a double can tell the probability from 0 and 1.
-- `clamped` names eta once, for a deployed model, whose own guard keeps NULL away from it.
SELECT CASE WHEN eta > 36 THEN 36 WHEN eta < -36 THEN -36 ELSE eta END AS bounded,
       GREATEST(LEAST(eta, 36), -36) AS clamped
FROM predictors
