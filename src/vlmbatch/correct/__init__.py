"""`vlmbatch correct`: reads a person's file, and decides what they changed. See docs/corrections.md."""
