-- The five largest weights in each group.
WITH ranked AS (
  SELECT grp, weight, ROW_NUMBER() OVER (PARTITION BY grp ORDER BY weight DESC) AS place
  FROM weights
)
SELECT grp, place, weight FROM ranked WHERE place <= 5
