"""Traffic: readings in, alerts out."""
