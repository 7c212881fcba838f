"""Scoring translations, and comparing decoding settings."""
