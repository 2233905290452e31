-- The share of non-cases among those at or below the threshold.
SELECT SUM(CASE WHEN g <= threshold THEN m0 ELSE 0 END)
       / NULLIF(SUM(CASE WHEN g <= threshold THEN m1 + m0 ELSE 0 END), 0) AS npv
FROM masses
