-- A macro's arguments, checked, under the names that the formulas read.
cf_input AS (
  SELECT
    cf_source AS source_row,
    CASE WHEN typeof(trial) = '"NULL"' THEN 0 ELSE CAST(trial AS DOUBLE) END AS s,
    COALESCE(setting, CASE WHEN typeof(trial) = '"NULL"' THEN 'observational' ELSE 'transport' END) AS chosen_setting,
    $estimator AS chosen_estimator,
    CAST(weight AS DOUBLE) AS own_weight,
    CAST(frequency AS DOUBLE) AS f,
    $columns,
    typeof(trial) <> '"NULL"' AS has_trial,
    typeof(treatment) <> '"NULL"' AS has_treatment,
    typeof(treatment_model) <> '"NULL"' AS has_e,
    typeof(selection_model) <> '"NULL"' AS has_p,
    CAST(selection_model AS DOUBLE) AS own_p
  FROM query_table(data) AS cf_source
), cf_roles AS (
  SELECT
    *,
    chosen_setting <> 'observational' AS uses_trial,
    chosen_setting <> 'transport' AS uses_observational,
    CASE WHEN s = 1 THEN uses_trial ELSE uses_observational END AS in_source,
    CASE WHEN s = 1 THEN 1 ELSE own_weight END AS w,
    chosen_estimator <> 'ipw' AND NOT has_mu
      OR chosen_estimator <> 'om' AND (has_treatment AND NOT has_e OR uses_trial AND NOT has_p) AS uses_cells
  FROM cf_input
), cf_stack AS (
  SELECT * FROM cf_roles
  WHERE CASE
    WHEN chosen_setting NOT IN ('observational', 'transport', 'joint') THEN error('setting must be observational, transport or joint')
    WHEN COALESCE(chosen_estimator NOT IN ('om', 'ipw', 'dr'), TRUE) THEN error('estimator must be om, ipw or dr')
    WHEN uses_trial AND NOT has_trial THEN error('this setting needs trial')
    WHEN COALESCE(s NOT IN (0, 1), TRUE) THEN error('trial must be 1 or 0 in every row')
    WHEN s = 1 AND NOT uses_trial THEN FALSE
    WHEN NOT COALESCE(isfinite(w) AND w >= 0, FALSE) THEN error('weight is missing or negative')
    WHEN NOT COALESCE(isfinite(f) AND f >= 0 AND f = floor(f), FALSE) THEN error('frequency must be a whole number')
    WHEN w = 0 OR f = 0 THEN FALSE
    WHEN in_source AND in_arm_0 IS NULL THEN error('treatment or under is missing')
    WHEN in_source AND uses_trial AND has_p AND NOT COALESCE(own_p > 0 AND own_p < 1, FALSE) THEN error('selection_model must lie within (0, 1)')
    $checks
    ELSE TRUE END
)
