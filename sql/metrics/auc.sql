-- The chance that a case outranks a non-case who is someone else. Ties count one half.
-- The other columns come from pairs.sql. Each pair is counted from both of its ends.
SELECT SUM(m1 * non_cases_below + m0 * cases_above)
       / NULLIF(SUM(m1 * other_non_cases + m0 * other_cases), 0) AS auc
FROM pairs
