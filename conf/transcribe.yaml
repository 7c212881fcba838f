# transcribe.py. `python transcribe.py --help` prints every key, and docs/speech.md explains them.
# Any of them can be given a value in this file, such as `checkpoint: openai/whisper-base`.
defaults:
  - transcribe_schema
  - beam: default  # the search: a file in beam/
  - quiet
  - _self_

hydra:
  help:
    header: "Transcribe audio or video with Whisper. Its one group is beam. Keys: docs/speech.md"
