# For `test`: accuracy, calibration and drift under all 75 corruption conditions.
# The model is the checkpoint's. Add --data.cifar10_c FOLDER to read the official CIFAR-10-C files.
seed_everything: 0
mixed_precision: true
model:
  class_path: lightning_xai.ResNet18
data:
  class_path: lightning_xai.CIFAR10DataModule
  init_args:
    root: data
    ladder: true
    novel: []
audit:
  max_samples: 512
trainer:
  max_epochs: 200
  devices: 1
  callbacks:
    - class_path: lightning_xai.AttributionDrift
    - class_path: lightning_xai.Calibration
