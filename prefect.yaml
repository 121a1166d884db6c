# `meshrun up` serves these deployments, and `meshrun run` finds flows through them.
name: meshrun

deployments:
  - name: default
    entrypoint: flows/train.py:train_mnist
    description: The flow `train`, preset to the experiment `mnist`.
    parameters:
      experiment: mnist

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
