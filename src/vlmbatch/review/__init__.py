"""What is made from finished results: exports, and the review page."""
