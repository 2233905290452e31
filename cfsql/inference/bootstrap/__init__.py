"""The bootstrap: the same graph of formulas, with every fit and total in it found again."""
