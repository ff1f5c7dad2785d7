"""What a recorded run is made of: steps, assumptions, and stand-ins for sizes, numbers and containers.

It is the tracer's lowest folder, and imports the others up to `_sandbox`.
"""
