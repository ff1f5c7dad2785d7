"""How `torch.save` comes to write a file, which it does in C."""

SAVES_FILE = "_open_zipfile_writer"  # in `torch.serialization`
