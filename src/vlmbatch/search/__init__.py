"""Search and near-duplicates, over vectors that `embed` makes and the store keeps."""
