"""Splitting a document into segments, masking the spans to copy, and restoring them."""
