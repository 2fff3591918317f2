"""Where results go: the columns, the journal that resume rests on, JSONL and Parquet."""
