-- One estimate against another.
SELECT estimate - baseline AS difference,
       estimate / NULLIF(baseline, 0) AS ratio,
       estimate * (1 - baseline) / NULLIF(baseline * (1 - estimate), 0) AS odds_ratio
FROM estimates
