-- The mass that each person is paired with for the AUC, less that person's own.
-- `below1` and `below0` come from order/running_sums.sql. A row of frequency f is f people.
SELECT below0 - m0 / f / 2 AS non_cases_below,
       SUM(m1) OVER (PARTITION BY grp) - below1 - m1 / f / 2 AS cases_above,
       SUM(m0) OVER (PARTITION BY grp) - m0 / f AS other_non_cases,
       SUM(m1) OVER (PARTITION BY grp) - m1 / f AS other_cases
FROM masses
