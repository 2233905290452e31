-- What a learner's second regression predicts, in a doubly robust fit: y - mu, as the masses have it.
-- `modelled` is the outcome model's mass. A classifier learns the residual as a chance.
SELECT CASE WHEN r > 0 THEN (m1 - modelled) / r ELSE 0 END AS residual,
       CASE WHEN r > 0 THEN ((m1 - modelled) / r + 1) / 2 ELSE 0 END AS as_chance
FROM masses
