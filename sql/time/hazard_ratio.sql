-- Cox's model of the arm alone, with Breslow's rule for ties.
-- `at_risk1` and `at_risk0` are each arm's weight still at risk when the row's time comes.
-- `events1` and `events0` are the row's weight in each arm, if it has the event.
-- `newton` is the next log of the hazard ratio, from a `log_ratio` that is near it.
SELECT CASE WHEN ratio * at_risk1 + at_risk0 > 0
            THEN ratio * at_risk1 / (ratio * at_risk1 + at_risk0) ELSE 0 END AS share,
       SUM(events1 * (1 - share) - events0 * share) AS score,
       SUM((events1 + events0) * share * (1 - share)) AS information,
       log_ratio + score / NULLIF(information, 0) AS newton
FROM risk_sets
