# @package _global_
# A grid of beam widths and length penalties: python evaluate.py -m sweep=beam
# A key on the command line replaces its line here, as in beam.B=2,4, or adds another axis to the grid.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      beam.B: 1,2,5
      beam.alpha: 0,0.7,1.5

data:
  split: ${unless:${source},${unless:${data.file},val}}  # tune on the run's validation text, unless other text is named
