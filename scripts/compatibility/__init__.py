"""The parts of `scripts/check-compatibility`."""
