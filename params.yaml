# Every key is explained in meshrun's docs/reference/params.md.

# The experiments that `dvc repro` builds.
repro: [mnist]

datasets:
  photos: {source: folder, path: photos}
  cassava: {source: tfds, name: cassava, image_size: 300}
  mnist: {source: mnist, validation: 0.05}
  fashion-mnist: {source: fashion-mnist, validation: 0.05}
  mnist-80-20: {source: mnist, validation: 0.2}
  mnist-5k: {source: mnist-5k}
  synthetic: {source: synthetic}
  # Validation is taken from the end of the first nine tenths, where the last tenth's first play
  # begins. It is kept small, so that a model has seen the text that published recipes train on.
  shakespeare: {source: shakespeare, validation: 0.002}
  tickets:
    source: text
    path: {train: tickets/train.csv, test: tickets/test.csv}
    text_column: text
    label_column: category
    validation: 0.05
  imagenet-shaped:
    {source: synthetic, image_size: 224, channels: 3, classes: 1000, examples: 2500, validation: 0.04}
  imagenet-shaped-small:
    {source: synthetic, image_size: 64, channels: 3, classes: 1000, examples: 1000, test_examples: 200}

experiments:
  # Over 99% in one epoch.
  mnist:
    dataset: mnist
    model: {name: compact_cnn}
    engine: jax
    accelerator: auto
    devices: auto
    seed: 0
    batch_size: 128
    epochs: 1
    optimizer: {name: adamw, learning_rate: 0.012, beta_1: 0.8, beta_2: 0.95, weight_decay: 0.05}
    schedule: {name: one_cycle}
    label_smoothing: 0.1

  # The batch is split 8 ways, and one kernel 4 ways. On a CPU the devices are virtual.
  mnist-sharded:
    dataset: mnist
    model: {name: sharded_cnn}
    devices: 8
    mesh: {data: -1, model: 4}
    batch_axes: [data, model]
    sharding:
      - {match: "large_k/kernel", spec: [null, null, null, model]}
    seed: 0
    batch_size: 192
    epochs: 5
    optimizer: {name: adam, learning_rate: 0.01}
    schedule: {name: exponential, decay: 0.6}

  # Needs no network. The demo runs it when no MNIST mirror answers.
  mnist-5k:
    dataset: mnist-5k
    model: {name: compact_cnn}
    seed: 0
    batch_size: 64
    epochs: 3
    optimizer: {name: adamw, learning_rate: 0.012, beta_1: 0.8, beta_2: 0.95, weight_decay: 0.05}
    schedule: {name: one_cycle}
    label_smoothing: 0.1

  # Takes the TPU, or else the GPUs, or else the CPU. Batch and decay follow the number of replicas.
  mnist-tpu:
    dataset: mnist-80-20
    model: {name: pooled_cnn, padding: same}
    engine: tensorflow
    seed: 0
    batch_size_per_device: 64
    epochs: 14
    optimizer: {name: rmsprop, learning_rate: 0.01}
    schedule: {name: exponential, staircase: true, decay: 0.6, decay_on_replicas: 0.7}

  # Your own photos, in photos/<class>/: a new head on a frozen ResNet-50.
  # See docs/start/photos.md.
  photos:
    dataset: photos
    model: {name: resnet50, weights: imagenet, freeze: true, pool: all}
    seed: 0
    batch_size: 16
    epochs: 30
    optimizer: {name: adamw, learning_rate: 0.001, weight_decay: 0.1}
    schedule: {name: cosine}
    label_smoothing: 0.1
    class_weight: balanced
    early_stopping: 10
    log_every: 200
    # retrain: {cron: "0 2 * * *", timezone: UTC}    # see docs/guides/retraining.md

  # The same photos, fine-tuning all of a pretrained timm model. See docs/guides/pytorch.md.
  photos-timm:
    dataset: photos
    model: {name: timm, id: vit_tiny_patch16_224.augreg_in21k_ft_in1k}
    seed: 0
    batch_size: 32
    epochs: 3
    optimizer: {name: adamw, learning_rate: 0.0002, weight_decay: 0.05}
    schedule: {name: cosine, warmup: 0.1}
    augment: {flip: horizontal}
    label_smoothing: 0.1

  # Fine-tunes all of ResNet-50. It downloads 1.3 GB, and wants a GPU.
  cassava:
    dataset: cassava
    model: {name: resnet50, weights: imagenet, hidden: 1016}
    engine: tensorflow
    seed: 0
    batch_size_per_device: 64
    epochs: 5
    optimizer: {name: adam, learning_rate: 1.0e-4}

  # A throughput test for TPUs, on an epoch as long as ImageNet's.
  resnet50-synthetic:
    dataset: imagenet-shaped
    model: {name: resnet50}
    engine: torch_xla
    seed: 0
    batch_size_per_device: 128
    epochs: 1
    repeat: 500
    optimizer: {name: sgd, learning_rate: 0.1, momentum: 0.9, weight_decay: 1.0e-4, coupled_decay: true}
    log_every: 20
    log_devices: true

  # The same on timm's own ResNet-50.
  resnet50-synthetic-timm:
    dataset: imagenet-shaped
    model: {name: timm, id: resnet50, weights: none}
    engine: torch_xla
    seed: 0
    batch_size_per_device: 128
    epochs: 1
    repeat: 500
    optimizer: {name: sgd, learning_rate: 0.1, momentum: 0.9, weight_decay: 1.0e-4, coupled_decay: true}
    log_every: 20
    log_devices: true

  # The first at a size that a CPU can bear.
  resnet50-synthetic-small:
    dataset: imagenet-shaped-small
    model: {name: resnet50}
    engine: torch_xla
    devices: 2
    seed: 0
    batch_size_per_device: 8
    epochs: 1
    optimizer: {name: sgd, learning_rate: 0.01, momentum: 0.9, weight_decay: 1.0e-4, coupled_decay: true}
    log_every: 20
    log_devices: true

  # A small GPT that writes plays, a character at a time. See docs/start/text.md.
  shakespeare:
    dataset: shakespeare
    objective: causal_lm
    model: {name: gpt, layers: 4, heads: 4, width: 128}
    tokenizer: characters
    context: 64
    seed: 0
    batch_size: 12
    steps: 2000
    validate_every: 250
    optimizer:
      {name: adamw, learning_rate: 0.003, beta_2: 0.99, epsilon: 1.0e-9, weight_decay: 0.1, decay: matrices, clip_norm: 1.0}
    schedule: {name: one_cycle, warmup: 0.05}
    log_every: 50

  # The same model fills in masked characters, as BERT was trained to.
  shakespeare-masked:
    dataset: shakespeare
    objective: masked_lm
    model: {name: gpt, layers: 4, heads: 4, width: 128}
    tokenizer: characters
    context: 64
    seed: 0
    batch_size: 12
    steps: 2000
    validate_every: 250
    optimizer:
      {name: adamw, learning_rate: 0.002, beta_2: 0.99, epsilon: 1.0e-9, weight_decay: 0.1, decay: matrices, clip_norm: 1.0}
    schedule: {name: one_cycle, warmup: 0.05}
    log_every: 50

  # Your own labelled texts, in tickets/: it fine-tunes a pretrained MiniLM. It needs transformers.
  tickets:
    dataset: tickets
    model: {name: transformers, id: sentence-transformers/all-MiniLM-L6-v2}
    context: 64
    seed: 0
    batch_size: 32
    epochs: 4
    optimizer: {name: adamw, learning_rate: 0.0003, epsilon: 1.0e-9, weight_decay: 0.01, clip_norm: 1.0}
    schedule: {name: one_cycle, warmup: 0.1}
    log_every: 50

# Overrides that are too long for a flag: meshrun compare mnist-sharded --vary variant=replicated,fsdp
variants:
  replicated: {mesh: {data: -1}, batch_axes: [data], sharding: []}
  fsdp: {mesh: {data: -1}, batch_axes: [data], sharding: fsdp}
  split-hidden:
    mesh: {data: -1, model: 2}
    batch_axes: [data]
    sharding:
      - {match: "hidden/kernel", spec: [null, model]}
  # For gpt, as in Megatron-LM: each device has some of a block's heads and of its hidden units.
  tensor-parallel:
    mesh: {data: -1, model: 2}
    batch_axes: [data]
    sharding:
      - {match: "_in/kernel", spec: [null, model]}
      - {match: "_out/kernel", spec: [model, null]}
