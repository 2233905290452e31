-- A row's weighted residual.
-- A fit makes it sum to zero against every column of the model.
SELECT CASE WHEN fitted THEN c * (y - mu) ELSE 0 END AS score
FROM scored
