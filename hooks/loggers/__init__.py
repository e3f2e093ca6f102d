"""`AbstractLogger`, the built-in loggers, and `StopOnMetric`."""
