# A GRU encoder-decoder with attention.
defaults:
  - /gru_schema@_here_

width: 128    # the size of the embeddings and of the hidden state
dropout: 0.0  # the share of units that are switched off in training
