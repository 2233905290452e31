-- One column of a natural cubic spline, from three neighbouring knots.
-- It is zero up to the first knot, a straight line from the last, and smooth between.
SELECT CASE WHEN x <= low THEN 0
            WHEN x <= mid THEN (x - low) * (x - low) * (x - low) / (mid - low) / (high - low)
            WHEN x <= high THEN 3 * x - low - mid - high
                                + (high - x) * (high - x) * (high - x) / (high - mid) / (high - low)
            ELSE 3 * x - low - mid - high END AS basis
FROM stack
