"""What applications hold: runtimes, models, devices and calbins."""
