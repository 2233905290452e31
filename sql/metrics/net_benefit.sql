-- True positives less false positives at the threshold's odds, for each person.
SELECT (SUM(CASE WHEN g > threshold THEN m1 ELSE 0 END)
        - SUM(CASE WHEN g > threshold THEN m0 ELSE 0 END) * threshold / (1 - threshold))
       / NULLIF(SUM(t), 0) AS net_benefit,
       (SUM(m1) - SUM(m0) * threshold / (1 - threshold)) / NULLIF(SUM(t), 0) AS treat_all
FROM masses
