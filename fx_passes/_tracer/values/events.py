"""What Python does with traced values that leaves no step. A subclass of the recorder may listen."""

import enum


class Event(enum.Enum):
    """The comments give what comes with each."""

    INPUT = enum.auto()  # a value from outside, such as a part of an input, and its step
    LENGTH = enum.auto()  # the step of the tensor or shape that `len` is given
    ITERATION = enum.auto()  # the step of the tensor or shape that Python walks through
    SIZE_AS_INT = enum.auto()  # the number that a builtin or NumPy is given
    SIZE_AS_KEY = enum.auto()  # the number or shape that is hashed
    SIZES_ONE_BY_ONE = enum.auto()  # the first size in a call such as `torch.zeros(n, 2)`
    TRAINING_FLAG = enum.auto()
    LAYER_OUTSIDE_MODEL = enum.auto()
    REGION = enum.auto()  # of `no_grad` or autocast
    VMAP = enum.auto()
    AUTOGRAD_FUNCTION = enum.auto()
