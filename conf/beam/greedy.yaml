# Greedy search, which is the fastest: take the most likely token at each step.
defaults:
  - default

B: 1
