"""The columns of a result, and their forms in JSONL, in Parquet and on a terminal."""
