"""A target runs a case under the watchdog: our engine, a server, or any command."""
