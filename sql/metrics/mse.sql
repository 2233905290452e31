-- Mean squared error: the Brier score. The two errors come from errors.sql.
SELECT SUM(m1 * case_error + m0 * non_case_error) / NULLIF(SUM(t), 0) AS mse
FROM masses
