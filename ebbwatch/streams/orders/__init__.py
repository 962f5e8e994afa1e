"""Orders: the books, customer alerts and scores."""
