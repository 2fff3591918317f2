"""One file for each task: from a row to requests, and from their results to columns."""
