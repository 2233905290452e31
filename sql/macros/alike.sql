-- Rows that are alike become one, of their frequencies together. With cell means, few are left.
cf_alike AS (
  SELECT * EXCLUDE ($merged), $sums FROM cf_stack GROUP BY ALL
)
