"""Runs SQL: one class for each database, behind one interface."""
