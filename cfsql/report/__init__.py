"""A study as one page of HTML, which holds only aggregates."""
