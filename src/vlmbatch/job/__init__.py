"""One run from the command line: inputs, resume, the model and the output, joined."""
