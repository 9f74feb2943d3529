"""The row filter `data.where`: its syntax, its value for each row, and the files and row groups that it rules out."""
