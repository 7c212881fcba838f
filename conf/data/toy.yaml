# @package _global_
# A generated English-to-German task that trains in under a minute.
data:
  name: toy
  vocab_size: 1000     # subword pieces, shared by both languages
train:
  epochs: 3
  batch_tokens: 1000   # tokens in a batch, padding included
  learning_rate: 5e-3  # at its peak
  label_smoothing: 0
