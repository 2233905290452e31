-- The saturated model: the weighted mean of the fitted rows in the row's cell.
SELECT CASE WHEN SUM(CASE WHEN fitted THEN c ELSE 0 END) OVER (PARTITION BY cell) > 0
            THEN SUM(CASE WHEN fitted THEN c * y ELSE 0 END) OVER (PARTITION BY cell)
                 / SUM(CASE WHEN fitted THEN c ELSE 0 END) OVER (PARTITION BY cell)
            ELSE 0 END AS mean
FROM stack
