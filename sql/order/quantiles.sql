-- The candidates for the values on either side of a quantile: the least of each is the one.
-- `upto` counts the people at or below x.
SELECT CASE WHEN upto > FLOOR(share * (SUM(people) OVER (PARTITION BY grp) - 1)) THEN x END AS lower,
       CASE WHEN upto > CEIL(share * (SUM(people) OVER (PARTITION BY grp) - 1)) THEN x END AS upper
FROM ordered
