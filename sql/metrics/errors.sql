-- The squared error of a predicted risk, for a case and for a non-case.
SELECT (1 - g) * (1 - g) AS case_error,
       g * g AS non_case_error
FROM masses
