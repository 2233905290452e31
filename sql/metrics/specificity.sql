-- The share of non-cases at or below the threshold.
SELECT SUM(CASE WHEN g <= threshold THEN m0 ELSE 0 END) / NULLIF(SUM(m0), 0) AS specificity
FROM masses
