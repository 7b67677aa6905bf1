"""Typed columns to category codes and values, and those to model inputs."""
