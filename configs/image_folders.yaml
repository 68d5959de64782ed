# Fine-tune or audit any timm model on your own folders of pictures.
seed_everything: 0
mixed_precision: true
model:
  class_path: lightning_xai.TimmClassifier
  init_args:
    name: resnet18.a1_in1k
    pretrained: true
data:
  class_path: lightning_xai.ImageFolderDataModule
  init_args:
    root: data
    corruptions: [gaussian_noise_3]
audit:
  every_n_epochs: 5
trainer:
  max_epochs: 10
  devices: 1
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_xai.AttributionDrift
    - class_path: lightning_xai.Calibration
    - class_path: lightning_xai.SoftStability
    - class_path: lightning_xai.SurrogateFidelity
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, enable_version_counter: false}
