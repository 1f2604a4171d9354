"""Other robots' protocols, translated to ours. A bridge calls the service as a robot does."""
