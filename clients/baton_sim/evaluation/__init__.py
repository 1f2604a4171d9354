"""`baton eval`: matched episodes in closed loop, under several ways of sparing calls."""
