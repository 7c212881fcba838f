# Local CSV files. Training writes logs/version_N/metrics.csv. An evaluation's scores are already in its own files.
_target_: pytorch_lightning.loggers.CSVLogger
save_dir: null  # the directory for the logs; unset, logs/ in the output directory
name: null      # a subdirectory of logger.save_dir
