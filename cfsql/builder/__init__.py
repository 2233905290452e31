"""Builds all SQL, from the formulas in `sql/`. Nothing here runs a query."""
