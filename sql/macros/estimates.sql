-- Each estimate with the design variance of its influence values, for each subgroup.
cf_values AS (
  SELECT grp, f, s, y, in_source, chosen_estimator, chosen_setting, has_mu, has_e, has_p, uses_trial,
         uses_cells, $values
  FROM $last
), cf_variances AS (
  SELECT s.grp AS grp, $summed FROM ($variance) GROUP BY ALL
), cf_wide AS (
  SELECT
    grp,
    any_value(chosen_estimator) AS own_estimator,
    any_value(chosen_setting) AS own_setting,
    bool_and(NOT in_source OR y IN (0, 1)) AS is_binary,
    CAST(sum(f) AS BIGINT) AS people,
    any_value(CASE
      WHEN chosen_estimator = 'dr' AND NOT (has_mu OR has_e OR has_p AND uses_trial)
        THEN 'sandwich with cell means; assumes independent rows'
      WHEN chosen_estimator = 'dr'
        THEN 'influence values; assumes independent rows, and that all the models are right and not overfitted'
      WHEN chosen_estimator = 'ipw' AND NOT uses_cells
        THEN 'sandwich; assumes independent rows, and that the given chances are known, not fitted'
      END) AS method,
    $estimates
  FROM cf_values
  GROUP BY grp
  HAVING bool_or(s = 0)
), cf_long AS (
  SELECT grp, own_estimator, own_setting, people, method, is_binary, unnest([$lines], recursive := TRUE)
  FROM cf_wide JOIN cf_variances USING (grp)
), cf_errors AS (
  SELECT *, CASE WHEN method IS NOT NULL AND estimate IS NOT NULL AND isfinite(variance)
                 THEN sqrt(greatest(variance, 0)) END AS own_error
  FROM cf_long
  WHERE is_binary OR own_metric IN ('mean', 'difference')
)
SELECT
  own_metric AS metric, own_estimator AS estimator, own_setting AS setting, 'target' AS population,
  CAST(own_under AS VARCHAR) AS under, $labels grp.own AS subgroup,
  estimate, own_error AS std_error, $low AS conf_low, $high AS conf_high,
  COALESCE(method, 'none: only dr has a valid error with these models') AS se_method, people AS n
FROM cf_errors
ORDER BY grp, place
