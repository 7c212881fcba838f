# Hydra neither logs nor makes folders of its own.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    template: "${hydra.help.header}\n\n${key_help:}\n\n${hydra.help.footer}"  # see help.yaml
    footer: "Set a key as key=value. Hydra's own flags: --hydra-help"
