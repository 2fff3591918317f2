"""Tuned CPU operations on numpy arrays, compiled for this processor when first used.

Every output value is summed in an order that does not depend on the other rows or on the thread
that computes it, so a row's result is the same to the bit in any batch.
"""
