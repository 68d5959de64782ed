# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: lightning_xai.AttributionDrift
    init_args:
      explainers:
      - saliency
      - class_path: lightning_xai.IntegratedGradients
        init_args:
          steps: 4
          baseline: null
          name: null
      top_fraction: 0.2
      shifts:
        fog:
          class_path: lightning_xai.Corruption
          init_args:
            name: fog
            severity: 2
      data: null
      adapter: null
      max_samples: null
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.Calibration
    init_args:
      bins: 15
      shifts: null
      data: null
      adapter: null
      max_samples: 40
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.SoftStability
    init_args:
      explainers:
      - grad_cam
      radii:
      - 1
      - 4
      epsilon: 0.1
      delta: 0.1
      top_fraction: 0.25
      patch_size: null
      control: true
      sampling: sequential
      mus: null
      smoothing: null
      votes: 32
      shifts: null
      data: null
      adapter: null
      max_samples: 2
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.SurrogateFidelity
    init_args:
      fit_on: null
      shifts: null
      data: null
      adapter: null
      max_samples: null
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.SanityChecks
    init_args:
      explainers:
      - saliency
      - random
      shifts: null
      data: null
      adapter: null
      max_samples: null
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.AttributionStats
    init_args:
      explainers:
      - random
      shifts: null
      data: null
      adapter: null
      max_samples: null
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.Faithfulness
    init_args:
      explainers:
      - saliency
      steps: 10
      saco: true
      shifts: null
      data: null
      adapter: null
      max_samples: 2
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning_xai.EarlyWarning
    init_args:
      false_alarm_rate: 0.05
      save_to: detector.safetensors
      shifts: null
      data: null
      adapter: null
      max_samples: 60
      every_n_epochs: null
      seed: null
      chunk_size: null
      precision: null
      name: null
      report_dir: null
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: null
      filename: last
      monitor: null
      verbose: false
      save_last: null
      save_top_k: 1
      save_on_exception: false
      save_weights_only: false
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: null
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: false
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_xai.ConvNet
  init_args:
    num_classes: 7
    channels: 1
    width: 4
    lr: 0.01
    weight_decay: 0.03
    warmup_epochs: 1.0
    label_smoothing: 0.0
data:
  class_path: lightning_xai.DigitsDataModule
  init_args:
    corruptions:
    - contrast_2
    split_seed: 0
    batch_size: 32
audit:
  max_samples: 8
  every_n_epochs: null
  seed: null
  chunk_size: null
  precision: null
  adapter:
    forward: null
    unpack: null
    output: logits
    mean: null
    std: null
run_name: small
mixed_precision: false
test_after_fit: false
ckpt_path: null
weights_only: null
