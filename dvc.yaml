# Four stages for each experiment in params.yaml's list `repro`.
stages:
  # Notes the hashes of your data, model code, tokenizer and `init_from`, which this file cannot
  # look up.
  watch:
    foreach: ${repro}
    do:
      cmd: meshrun stage watch ${item}
      always_changed: false  # the stage switches this on once there are such files
      params:
        - datasets
        - experiments.${item}.dataset
        - experiments.${item}.model
      outs:
        - outputs/${item}/watched-data.json:
            persist: true
        - outputs/${item}/watched-model.json:
            persist: true

  prepare:
    foreach: ${repro}
    do:
      cmd: meshrun stage prepare ${item}
      deps:
        - outputs/${item}/watched-data.json
      params:
        - datasets
        - experiments.${item}.dataset
      outs:
        # Kept between runs of the stage, which leaves it alone if another data set was edited.
        - data/experiments/${item}:
            persist: true

  train:
    foreach: ${repro}
    do:
      cmd: meshrun stage train ${item}
      deps:
        - data/experiments/${item}
        - outputs/${item}/watched-model.json
      params:
        - experiments.${item}
      outs:
        - outputs/${item}/run

  evaluate:
    foreach: ${repro}
    do:
      cmd: meshrun stage evaluate ${item}
      deps:
        - data/experiments/${item}
        - outputs/${item}/run
      metrics:
        - outputs/${item}/metrics.json:
            cache: false
      plots:
        - outputs/${item}/loss.json:
            x: step
            y: loss
        - outputs/${item}/accuracy.json:
            x: step
            y: accuracy
            y_label: accuracy on the training batch
        - outputs/${item}/confusion.json:
            template: confusion
            x: predicted
            y: actual
