"""The work behind each function of `fedperm.api`."""
