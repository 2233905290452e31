-- Masses when the target's unseen outcomes have the mean `tilted`, and not mu.
-- `o` is t on the rows whose outcome is seen. `unseen` is t - o, and `excess` is r - o.
-- `seen` is o y, and `residual` comes from models/tilt.sql. Wherever y is unseen, it stands as 0.
SELECT o * mu + unseen * tilted AS om,
       seen + unseen * tilted + excess * residual AS dr,
       o + excess * k AS r,
       t - m1 AS m0,
       -- What the tilt does to the mean of the unseen outcomes.
       SUM(unseen * (tilted - mu)) / NULLIF(SUM(unseen), 0) AS shift
FROM weights
