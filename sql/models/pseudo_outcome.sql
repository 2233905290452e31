-- A regression in a pseudo-population, where a row has the mass c, of which m1 are cases.
-- The fit makes `score` sum to zero against every column. It is a regression of `y` weighted by c,
-- but for `rest`: the doubly robust corrections on source rows outside the target.
SELECT CASE WHEN fitted THEN m1 - c * mu ELSE 0 END AS score,
       CASE WHEN c > 0 THEN m1 / c ELSE 0 END AS y,
       CASE WHEN c > 0 THEN 0 ELSE m1 END AS rest
FROM masses
