-- With three or more arms, each arm's chance against the rest, rescaled so that they sum to 1.
SELECT CASE WHEN all_arms > 0 THEN one_arm / all_arms ELSE 0 END AS e
FROM scored
