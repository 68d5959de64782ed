# A small network on built-in digits: what `lightning-xai demo` runs.
seed_everything: 0
model:
  class_path: lightning_xai.ConvNet
  init_args: {num_classes: 7, channels: 1}
data:
  class_path: lightning_xai.DigitsDataModule
audit:
  every_n_epochs: 2
trainer:
  max_epochs: 6
  accelerator: cpu
  log_every_n_steps: 8
  enable_model_summary: false
  callbacks:
    - class_path: lightning_xai.AttributionDrift
    - class_path: lightning_xai.Calibration
    - class_path: lightning_xai.SoftStability
    - class_path: lightning_xai.SurrogateFidelity
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, enable_version_counter: false}
