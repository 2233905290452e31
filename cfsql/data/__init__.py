"""From the files, frames and tables of a study to the checked rows of one question."""
