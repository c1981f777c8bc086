"""The process that runs our engine and publishes its progress."""
