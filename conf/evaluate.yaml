# evaluate.py. `python evaluate.py --help` explains every key.
# Any of them can be given a value in this file, such as `checkpoint: runs/first`.
defaults:
  - evaluate_schema
  - beam: default  # the search: a file in beam/
  - sweep: null    # a grid of settings: a file in sweep/
  - logger: csv    # where the scores are logged: a file in logger/
  - quiet
  - _self_

hydra:
  output_subdir: .hydra
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}  # unless output= is given; _2 or _3 is added if it is taken
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}
  callbacks:
    plan:  # checks the run and claims its folder before Hydra writes anything
      _target_: engine.cli.plan.Planner
  help:
    header: "Score a model, or with -m sweep its settings. See docs/evaluating.md"
