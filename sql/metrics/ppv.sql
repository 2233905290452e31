-- The share of cases among those above the threshold.
SELECT SUM(CASE WHEN g > threshold THEN m1 ELSE 0 END)
       / NULLIF(SUM(CASE WHEN g > threshold THEN m1 + m0 ELSE 0 END), 0) AS ppv
FROM masses
