# serve.py. `python serve.py --help` prints every key, and docs/serving.md explains them.
# Any of them can be given a value in this file, such as `port: 8080`.
defaults:
  - serve_schema
  - beam: default  # the search of a request that asks for no other: a file in beam/
  - quiet
  - _self_

hydra:
  help:
    header: "Serve a model over HTTP. Its one group is beam. Keys: docs/serving.md"
