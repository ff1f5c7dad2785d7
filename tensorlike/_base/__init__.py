"""What every folder builds on: errors, the level, places in the user's code, and how a call is recorded.

It also holds all uses of torch's private APIs. It imports nothing else of ours.
"""
