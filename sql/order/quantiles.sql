-- The candidates for the values on either side of a quantile: the least of each is the one.
-- `upto` counts the people at or below x. The quantile lies between the two, at `place`.
SELECT CASE WHEN upto > FLOOR(share * (SUM(people) OVER (PARTITION BY grp) - 1)) THEN x END AS lower,
       CASE WHEN upto > CEIL(share * (SUM(people) OVER (PARTITION BY grp) - 1)) THEN x END AS upper,
       share * (SUM(people) OVER (PARTITION BY grp) - 1) AS place,
       lower + (place - FLOOR(place)) * (upper - lower) AS quantile
FROM ordered
