"""Any command, process or test as a target."""
