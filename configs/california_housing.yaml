# An MLP on the middle incomes of California Housing, or on your own CSV file.
seed_everything: 0
test_after_fit: true
model:
  class_path: lightning_xai.MLPRegressor
data:
  class_path: lightning_xai.CSVDataModule
  init_args:
    path: null  # Fetched through scikit-learn.
    target: MedHouseVal
    split_by: MedInc
    tails: 0.1
    batch_size: 200
audit:
  every_n_epochs: 50
trainer:
  max_epochs: 500
  accelerator: cpu
  callbacks:
    - class_path: lightning_xai.AttributionDrift
    - class_path: lightning_xai.SurrogateFidelity
      init_args: {fit_on: train, max_samples: 20000}
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val_loss, patience: 20, min_delta: 0.0001}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val_loss, filename: best, save_last: true, enable_version_counter: false}
