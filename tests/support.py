import io
import pickle

import torch


def reloaded(value):
    return pickle.loads(pickle.dumps(value))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
