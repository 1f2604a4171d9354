"""How the demo policy and its predictor are made."""
