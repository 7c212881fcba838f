# Weights & Biases. It uploads to the account of `wandb login`, unless logger.offline=true.
_target_: pytorch_lightning.loggers.WandbLogger
save_dir: null  # the directory for the logs; unset, logs/ in the output directory
name: null      # the run's name; unset, one that W&B generates
project: ${oc.env:WANDB_PROJECT,widebeam}  # the W&B project
entity: null    # the W&B user or team; unset, that of the login
group: null     # a W&B group for related runs
offline: false  # write local files only, which `wandb sync` can upload later
settings:
  quiet: true  # leave out the summary that W&B prints at the end of each run
