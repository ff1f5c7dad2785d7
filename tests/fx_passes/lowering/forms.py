"""Round trips through the forms in which a lowered module is saved."""

import io
import pickle
import runpy

import pytest
import torch

from fx_passes import lower_guards

REJECTED = (AssertionError, RuntimeError, torch.jit.Error)
quiet_torchscript = pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|Was not able to save)")


def reloaded(traced):
    return pickle.loads(pickle.dumps(lower_guards(traced)))


def scripted(traced):
    return torch.jit.script(lower_guards(traced, "script"))


def saved_script(traced):
    return torch.jit.load(io.BytesIO(scripted(traced).save_to_buffer()))


def saved_program(traced, *example):
    """With every size free."""
    free = [dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in example]
    program = torch.export.export(lower_guards(traced, "export"), example, dynamic_shapes=free)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def through_folder(lowered, folder, name="FxModule"):
    lowered.to_folder(folder, name)
    return runpy.run_path(str(folder / "module.py"))[name]()
