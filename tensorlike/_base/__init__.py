"""What every folder builds on: errors, the level, places in source code, and how a call becomes a node.

It also holds the writer of generated code, and all uses of torch's private APIs. It imports no other folder.
"""
