# @package _global_
# Your own corpus: a table of pairs in data.file; or train, val and optionally test files in data.dir, named
# SPLIT.LANGUAGE or SPLIT.LANGUAGE.gz. The other keys and the schedule are in ../train.yaml.
data:
  name: files
  vocab_size: 8000  # subword pieces, shared by both languages
