-- With clusters, the unit of sampling is the cluster, and its influence is that of its rows.
SELECT s, stratum, 1 AS f, SUM(z) AS z
FROM influence
GROUP BY s, stratum, cluster_id
