-- An event by a horizon. `status` is 1 for the event, 2 for a competing one, and 0 if censored.
-- `leaving` is the order in which people leave. At tied times, events go before censorings, and
-- those who reach the horizon go last.
SELECT CASE WHEN status = 1 AND time <= horizon THEN 1 ELSE 0 END AS y,
       status > 0 OR time >= horizon AS is_known,
       CASE WHEN time >= horizon THEN 2 * horizon
            WHEN status > 0 THEN time
            ELSE time * (1 + 1e-15) + 1e-100 END AS leaving
FROM stack
