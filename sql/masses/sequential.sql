-- Under a strategy: one visit's correction to the outcome model's masses, in the doubly robust form.
-- `r` is the weight of following the strategy through the visit, and `mu` what is expected there.
-- `later` is what the next visit expects or, after a person's last, the outcome.
SELECT CASE WHEN followed THEN r * (later - mu) ELSE 0 END AS correction,
       t - m1 AS m0
FROM weights
