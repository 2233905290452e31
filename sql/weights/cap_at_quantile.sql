-- The cap of `trim_quantile=`: a quantile of the arm's weights, in each group.
-- A quantile has no slope of its own, so the standard error uses `drift`. Its sum moves as the
-- quantile does: with the weights of the people near it (`nearness` is one over their number), and
-- with the share of people under it (`spacing` is the gap between neighbouring weights there).
SELECT quantile + (moved - held) AS cap,
       CASE WHEN near THEN nearness * (r - quantile * f) ELSE 0 END
       + spacing * (share * people - CASE WHEN r <= quantile * f * (1 + 1e-9) THEN people ELSE 0 END) AS drift
FROM weights
