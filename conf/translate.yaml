# translate.py. `python translate.py --help` explains every key.
# Any of them can be given a value in this file, such as `checkpoint: runs/first`.
defaults:
  - translate_schema
  - beam: default  # the search: a file in beam/
  - quiet
  - _self_

hydra:
  help:
    header: "Translate a file or standard input. See docs/translating.md"
