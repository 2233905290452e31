-- A seeded number below 2^31 - 1 for a whole number x, the same on every engine.
-- It is a cubic polynomial with random coefficients, so any four of its values are independent.
SELECT (((a * x + b) % 2147483647 * x + c) % 2147483647 * x + d) % 2147483647 AS hash
FROM numbered
