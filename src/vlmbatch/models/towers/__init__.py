"""Vision towers, written in the operations that run on any device."""
