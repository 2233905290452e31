-- The bin of a value, counted from 0. The guard is against rounding at the lowest.
SELECT CASE WHEN x > low THEN FLOOR((x - low) / width) ELSE 0 END AS bin
FROM scored
