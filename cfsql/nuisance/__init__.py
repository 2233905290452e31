"""Models of the outcome, the treatment and membership of a sample."""
