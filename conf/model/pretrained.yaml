# The architecture of the model that checkpoint= names. recipe=finetune chooses this file.
defaults:
  - /pretrained_schema@_here_

dropout: null  # the share of units that are switched off in training; unset, the checkpoint's own
