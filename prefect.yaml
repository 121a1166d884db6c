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
