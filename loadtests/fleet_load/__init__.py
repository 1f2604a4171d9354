"""The parts of `locustfile.py`."""
