# @package _global_
# A longer recipe for a corpus of Multi30k's size.
defaults:
  - override /model: transformer

data:
  vocab_size: 8000
model:
  width: 256
  hidden: 1024
  encoder_layers: 4
  decoder_layers: 4
  dropout: 0.3
train:
  epochs: 80
  batch_tokens: 4096
  learning_rate: 2e-3
  check_every: 1000  # an epoch takes less time than validating and saving
