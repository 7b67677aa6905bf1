"""Optimizers that run on the driver and see only an `Objective`."""
