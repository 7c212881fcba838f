# TensorBoard's event files: tensorboard --logdir runs
_target_: pytorch_lightning.loggers.TensorBoardLogger
save_dir: null  # the directory for the logs; unset, logs/ in the output directory
name: null      # a subdirectory of logger.save_dir
