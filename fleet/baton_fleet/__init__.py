"""Fleet state and queueing. No torch, no Ray."""
