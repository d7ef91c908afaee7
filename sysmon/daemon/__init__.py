"""The daemon process. `startup.py` sets it up, and `loop.py` holds its main loop."""
