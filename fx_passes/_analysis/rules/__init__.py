"""Shape rules for the operations that most models consist of, a hundred times quicker than fake tensors.

A rule gives the shape of a call that succeeds, or declines. Fake tensors then take over, and word any
fault. It imports `sizes` and `fake`.
"""
