"""The journal that resume rests on, and the result file that is published from it."""
