"""Makes the arguments of one call, and records each size and option that it chose on the way.

It imports only `findings` of the folder around it.
"""
