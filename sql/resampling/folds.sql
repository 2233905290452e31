-- Folds of equal size. Each run of `folds` units takes every fold once, from a random start.
-- `start` is the hash of the run.
SELECT unit - unit % folds AS run,
       (unit + start) % folds AS fold
FROM numbered
