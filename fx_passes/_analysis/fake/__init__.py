"""Works out what one of torch's operations returns, by running it on fake tensors.

Of `_analysis` it imports `sizes`.
"""
