-- For each score in each group: the mass up to and including it, and that with ties halved.
WITH ties AS (
  SELECT grp, g, SUM(m) AS m FROM masses GROUP BY grp, g
), running AS (
  SELECT grp, g, m,
         SUM(m) OVER (PARTITION BY grp ORDER BY g ROWS UNBOUNDED PRECEDING) AS upto
  FROM ties
)
SELECT grp, g, upto, upto - m / 2 AS below FROM running
