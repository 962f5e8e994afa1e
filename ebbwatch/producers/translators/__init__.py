"""From outside platforms' messages to ebbwatch's events."""
