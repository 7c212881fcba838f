"""Searches over token ids. Nothing here knows of text, files or threads, and nothing here drives the steps.

Shapes: N slots, B beams in each, V vocabulary entries, K continuations kept per beam, C candidates taken per step,
T steps, I source tokens, A rankings searched at once. S is a hypothesis's running score, and L its length.
"""
