"""The simulators, and the demo that runs on them."""
