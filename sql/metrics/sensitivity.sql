-- The share of cases above the threshold.
SELECT SUM(CASE WHEN g > threshold THEN m1 ELSE 0 END) / NULLIF(SUM(m1), 0) AS sensitivity
FROM masses
