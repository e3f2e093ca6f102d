"""`AbstractLogger`, the loggers for memory, W&B and MLflow, and `StopOnMetric`."""
