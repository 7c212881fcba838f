# @package _global_
# Multi30k: 29,000 image captions in English and German. It is downloaded, unless data.dir names a copy.
# The direction and the rest of the schedule are in ../train.yaml.
data:
  name: multi30k
train:
  epochs: 5
