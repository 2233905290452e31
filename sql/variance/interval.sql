-- One end of a confidence interval, on each scale.
-- `reach` is the standard error times the critical value, and is negative for the lower end. An
-- estimate at or past a bound keeps the linear scale.
SELECT estimate + reach AS linear,
       CASE WHEN estimate > 1e-9 AND estimate < 1 - 1e-9
            THEN 1 / (1 + (1 - estimate) / estimate * EXP(-reach / (estimate * (1 - estimate))))
            ELSE estimate + reach END AS logit,
       CASE WHEN estimate > 1e-9 THEN estimate * EXP(reach / estimate)
            ELSE estimate + reach END AS log
FROM estimates
