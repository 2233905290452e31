-- The mean of any loss, from its values for a case and for a non-case.
SELECT SUM(m1 * case_loss + m0 * non_case_loss) / NULLIF(SUM(t), 0) AS loss
FROM masses
