"""What each verb of a study does."""
