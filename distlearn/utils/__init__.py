"""Types, parameter checks, threads and buffers that every package uses."""
