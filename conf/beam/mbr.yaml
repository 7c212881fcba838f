# Minimum Bayes risk: draw samples, and return the one that agrees most with the others.
defaults:
  - default

algorithm: sample
mbr: chrf
