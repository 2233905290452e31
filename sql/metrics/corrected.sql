-- The effect on the treated, when a share of their gap from the trial's prediction would also be
-- there without the treatment. `baseline` is the trial's prediction for them without it.
SELECT observed - baseline - share * (observed - predicted) AS difference
FROM estimates
