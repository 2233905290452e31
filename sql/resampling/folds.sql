-- Folds of equal size, from each unit's place in a random order.
-- A cross-validation holds out one of its `parts`, and learners are cross-fitted within the rest.
SELECT place % parts AS held_out,
       CAST(FLOOR(place / parts) AS BIGINT) % folds AS fold
FROM numbered
