"""Run a local vision-language model over a whole dataset."""
