-- Who is averaged over (t), and who stands in for them under this treatment (r).
-- One rule serves every setting: the target's density at a row's covariates, over the density of
-- the source rows that took the treatment. A sample that is no source has density 0. With
-- p = P(trial | X):
--   setting         target   trial   observational
--   observational   1        0       1
--   transport       1 - p    p       0
--   joint           1 - p    p       1 - p
SELECT CASE WHEN in_target THEN c ELSE 0 END AS t,
       CASE WHEN in_arm AND target_density > 0
            THEN c * target_density
                 / (trial_density * e_trial + observational_density * e_observational)
            ELSE 0 END AS r,
       -- Positivity fails where the target has rows and the source, in effect, has none.
       trial_density * e_trial + observational_density * e_observational
       < 1e-12 * target_density AS unreached,
       -- The source's share of the two densities, as one score for the common support.
       (trial_density * e_trial + observational_density * e_observational)
       / NULLIF(trial_density * e_trial + observational_density * e_observational + target_density, 0)
       AS reach
FROM scored
