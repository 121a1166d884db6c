# Every key is explained in meshrun's docs/params.md.

# The experiments that `dvc repro` builds.
repro: [mnist]

datasets:
  mnist: {source: mnist, validation: 0.05}
  fashion-mnist: {source: fashion-mnist, validation: 0.05}
  mnist-5k: {source: mnist-5k}
  synthetic: {source: synthetic}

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
