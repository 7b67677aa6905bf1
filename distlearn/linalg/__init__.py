"""Dense numerics that depend on no model."""
