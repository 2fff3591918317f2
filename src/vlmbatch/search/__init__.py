"""Search: over vectors that `embed` makes and the store keeps, or for the words in a result's text."""
