"""`find_nonfinite`: follows each NaN and infinity from the operation that made it, element by element.

It imports `_graph`, `_sandbox` and the tracer's patching, and nothing else of the doctor.
"""
