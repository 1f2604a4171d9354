"""Scale models of GR00T N1.7, π0.5 and π0, on which the guidance study measures the default λ of each family."""
