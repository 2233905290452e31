-- The weight that undoes censoring: 1 over the chance of staying uncensored for so long.
-- Running sums, from the last to leave, give the people at risk (`at_risk`), the same with ties
-- halved (`midway`), and that total of their relative hazards (`exposed`).
-- `step` is a censored row's part of the Kaplan-Meier hazard, over the mean relative hazard.
-- Its second form is the limit of the first, where few of those at risk are tied.
-- `hazard` is the running sum of the steps. With no covariates, `risk` is 1.
SELECT CASE WHEN censored AND c > 0 THEN c * midway / exposed * (
              CASE WHEN at_risk - midway > 1e-5 * at_risk AND 2 * midway - at_risk > 1e-9 * at_risk
                   THEN LN(at_risk / (2 * midway - at_risk)) / (2 * (at_risk - midway))
                   ELSE 1 / midway END)
            ELSE 0 END AS step,
       EXP(CASE WHEN risk * hazard < 36 THEN risk * hazard ELSE 36 END) AS weight
FROM risk_sets
