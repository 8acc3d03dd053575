"""`make bench`: every target as a ratio, or a bound, measured in one run."""
