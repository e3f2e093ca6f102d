"""Private groundwork that knows nothing of reinforcement learning."""
