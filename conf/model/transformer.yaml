# A Transformer.
defaults:
  - /transformer_schema@_here_

width: 192         # the size of the embeddings and of each layer's output
heads: 4           # attention heads; width must be a multiple of this
hidden: 512        # the size of the feed-forward layers
encoder_layers: 3  # the depth of the encoder
decoder_layers: 2  # the depth of the decoder, which decides most of the decoding time
dropout: 0.0       # the share of units that are switched off in training
