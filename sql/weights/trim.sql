-- Weights held to a cap. A row of frequency f is f people.
SELECT CASE WHEN r > cap * f THEN cap * f ELSE r END AS r
FROM weights
