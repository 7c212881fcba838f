# @package _global_
# A short, gentle schedule for a model that is already trained. Typing checkpoint= chooses it.
defaults:
  - override /model: pretrained

data:
  max_tokens: 1024     # or the model's own limit, if that is lower
train:
  epochs: 1
  batch_tokens: 1024
  learning_rate: null  # chosen by the model's family
  warmup: 0.06
  weight_decay: 0.01
  label_smoothing: 0
