-- Kish's effective sample size. A row of frequency f is f people.
SELECT SUM(r) * SUM(r) / NULLIF(SUM(r * r / f), 0) AS ess
FROM weights
