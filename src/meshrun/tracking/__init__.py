"""From the run folder to MLflow. Importing these modules does not import MLflow, which is slow."""
