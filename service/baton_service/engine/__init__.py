"""The guided flow sampler, and what makes it fast."""
