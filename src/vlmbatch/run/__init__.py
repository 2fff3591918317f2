"""The one run loop, and the executors that it hands rows to."""
