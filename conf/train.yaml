# train.py. `python train.py --help` prints every key with its value and the comment on its line.
# The values here hold for every corpus, unless the chosen file in data/ or recipe/ gives its own.
defaults:
  - train_schema
  - _self_
  - model: gru    # the network: a file in model/
  - data: toy     # the corpus, with a schedule that suits it: a file in data/
  - recipe: null  # another model and schedule: a file in recipe/
  - logger: csv   # where the curves are logged: a file in logger/
  - quiet

checkpoint: null
metric: null

data:
  file: null            # a table of pairs: TSV, CSV or JSON Lines
  val_file: null        # a table of validation pairs; unset, drawn from data.file
  test_file: null       # a table of test pairs; unset, drawn from data.file
  split_seed: 0         # the seed for drawing those splits
  dir: null             # a directory that holds the corpus, for data=files and data=multi30k
  source: ${unless:${data.file},en}  # the source language, or its column in the table; unset, found from the headings
  target: ${unless:${data.file},de}  # the target language, or its column in the table; unset, found from the headings
  encoding: utf-8       # the encoding of the corpus's files
  vocab_size: 4000      # subword pieces of a new model, shared by both languages
  max_tokens: 256       # pairs with a longer side are skipped
  truncate: false       # cut a source that exceeds data.max_tokens, instead of skipping its pair
  vocabulary: null      # a finished run whose vocabulary to use, as ensembles need
  role: forward         # forward; reverse swaps the languages; lm ignores the source

train:
  epochs: 8             # passes over the training pairs, which may be a fraction
  batch_tokens: 1500    # tokens in each process's batch, on the longer side and with padding
  accumulate: 1         # batches whose gradients make one step
  learning_rate: 3e-3   # the peak rate; unset, 5e-4 for T5, 5e-5 for other pretrained models, 3e-4 for a model of train.py
  warmup: 0.1           # the share of the steps in which the learning rate rises
  weight_decay: 0.1     # AdamW's weight decay
  label_smoothing: 0.1  # the share of each label's probability that is spread over the vocabulary
  check_every: null     # steps between validating and saving; unset, at most an epoch or 2,000 steps

seed: 0  # for the initial weights, the order of the batches and dropout

hydra:
  sweep:
    dir: ${sweep_records:${output}}/${now:%Y-%m-%d}/${now:%H-%M-%S}  # hidden inside output=, or else in multirun/
  help:
    header: "Train or fine-tune a model. See docs/training.md"
