"""Makes one call, holds it to every annotation on its way, and says how far it got and why it failed.

It imports `inputs`, and what finds and describes the user's functions.
"""
