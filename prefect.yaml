# `meshrun up` and `meshrun worker` serve these deployments; `meshrun run` finds flows through them.
name: meshrun

deployments:
  - name: default
    entrypoint: flows/train.py:train_mnist
    description: The flow `train`, preset to the experiment `mnist`.
    parameters:
      experiment: mnist

  - name: default
    entrypoint: flows/train.py:train_text
    description: The flow `train`, preset to the experiment `shakespeare`.
    parameters:
      experiment: shakespeare

  - name: default
    entrypoint: flows/train.py:train
    description: Train and evaluate any experiment of params.yaml.
    parameters:
      experiment: mnist

  - name: default
    entrypoint: flows/compare.py:compare
    description: Train variants of an experiment one at a time, and set them side by side.
    parameters:
      experiment: mnist
      vary: {devices: [1, 2]}

  - name: default
    entrypoint: flows/sweep.py:sweep
    description: Search an experiment's settings, and choose among them on validation.
    parameters:
      experiment: mnist
      vary: {optimizer.learning_rate: "log:1e-3..1e-1"}

  # It gets a schedule for each experiment that has the key `retrain` in params.yaml.
  - name: default
    entrypoint: flows/retrain.py:retrain
    description: Retrain an experiment if anything has changed, and promote the result if it is better.
    parameters:
      experiment: mnist

  - name: default
    entrypoint: flows/regress.py:regress
    description: Check whether another Python environment trains more slowly, or to other losses.
    parameters:
      experiment: mnist
