# A compact ViT (width 128, patch 4) on CIFAR-10, with the same audits.
seed_everything: 0
mixed_precision: true
model:
  class_path: lightning_xai.ViT
  init_args: {patch_size: 4, width: 128, depth: 6, heads: 4, mlp_width: 256}
data:
  class_path: lightning_xai.CIFAR10DataModule
  init_args:
    root: data
    corruptions: [gaussian_noise_3, defocus_blur_3, contrast_3]
    novel: [cifar100, svhn]
    batch_size: 128
audit:
  every_n_epochs: 1
trainer:
  max_epochs: 200
  devices: 1
  callbacks:
    - class_path: lightning_xai.AttributionDrift
    - class_path: lightning_xai.Calibration
    - class_path: lightning_xai.SoftStability
    - class_path: lightning_xai.SurrogateFidelity
    - class_path: lightning_xai.ReloadCheck
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, enable_version_counter: false}
