-- What a learner's second regression predicts, in a doubly robust fit.
-- A classifier learns the residual as a chance.
SELECT y - mu AS residual,
       (y - mu + 1) / 2 AS as_chance
FROM scored
