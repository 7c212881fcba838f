"""Scores of text against references. Nothing here needs torch."""
