# @package _global_
# Generated questions and replies, for trying MMI decoding.
data:
  name: dialogue
  source: question
  target: reply
  vocab_size: 600      # subword pieces, shared by questions and replies
train:
  epochs: 2
  batch_tokens: 1000   # tokens in a batch, padding included
  learning_rate: 5e-3  # at its peak
  check_every: 1000    # greedy BLEU rewards nothing here, so the last model is the one kept
