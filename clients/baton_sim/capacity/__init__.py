"""How many robots a service holds: measured with replayed robots, or simulated."""
