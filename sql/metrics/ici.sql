-- The integrated calibration index: the mean distance of the smooth curve from the prediction.
SELECT SUM(t * ABS(smooth - g)) / NULLIF(SUM(t), 0) AS ici
FROM masses
