# For `test`: every audit, on three corruptions, CIFAR-100 and SVHN.
# The model is the checkpoint's.
seed_everything: 0
mixed_precision: true
model:
  class_path: lightning_xai.ResNet18
data:
  class_path: lightning_xai.CIFAR10DataModule
  init_args:
    root: data
    corruptions: [gaussian_noise_3, defocus_blur_3, contrast_3]
    novel: [cifar100, svhn]
trainer:
  max_epochs: 200
  devices: 1
  callbacks:
    - class_path: lightning_xai.AttributionDrift
    - class_path: lightning_xai.Calibration
    - class_path: lightning_xai.SoftStability
    - class_path: lightning_xai.SurrogateFidelity
    - class_path: lightning_xai.SanityChecks
    - class_path: lightning_xai.AttributionStats
    - class_path: lightning_xai.Faithfulness
    - class_path: lightning_xai.EarlyWarning
