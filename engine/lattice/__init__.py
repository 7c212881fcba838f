"""Searches over scores that are all known in advance: Viterbi and CTC. N items have up to T frames of V symbols."""
