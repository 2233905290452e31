-- Cox's model of proportional hazards.
-- Rows that end together are each at risk for half of that moment, so the running sums halve ties.
-- That is close to Efron's rule for ties, and holds under weights.
-- `risk` is a row's relative hazard, and `exposed` the weighted total of it in the row's risk set.
-- `baseline` is the running sum of the steps. The fit makes `score` sum to zero against every
-- column. `total` is a column's sum in the risk set, weighted as `exposed` is.
SELECT CASE WHEN ends AND c > 0 THEN c / exposed ELSE 0 END AS step,
       CASE WHEN fitted THEN c * (CASE WHEN ends THEN 1 ELSE 0 END - risk * baseline) ELSE 0 END
       AS score,
       CASE WHEN ends AND c > 0 THEN c * LN(2 * exposed / risk) ELSE 0 END AS loss,
       CASE WHEN ends AND c > 0 THEN total / exposed ELSE 0 END AS mean_at_risk
FROM risk_sets
