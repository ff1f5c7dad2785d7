import io
import pickle
import runpy

import pytest
import torch

import fx_passes
import tensorlike as tl
from fx_passes import lower_guards

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|Was not able to save)")

TEXT = "a\r\nb\x00c '''\"\"\" größe 次 \U0001f600 {0} {} \\n \x1b\x7f\x0b\u2028 # type: int"
MODE = "größe # type: int"


class Worded(torch.nn.Module):
    def forward(self, x, mode=MODE):
        tl.assert_finite(x, message=TEXT)  # type: ignore[misc] # type: text
        tl.check(x.shape[0] < 9, TEXT)
        return x if x.dim() == 1 and mode == MODE else -x  # type: Tensor


@pytest.mark.parametrize("form", ["save", "folder", "script", "export"])
def test_text_stays_text(form, tmp_path):
    x = torch.ones(2)
    traced = fx_passes.trace(Worded(), (x,))
    if form == "save":
        module = pickle.loads(pickle.dumps(lower_guards(traced)))
    elif form == "folder":
        lower_guards(traced).to_folder(tmp_path)
        module = runpy.run_path(tmp_path / "module.py")["FxModule"]()
    elif form == "script":
        script = torch.jit.script(lower_guards(traced, "script"))
        module = torch.jit.load(io.BytesIO(script.save_to_buffer()))
    else:
        file = io.BytesIO()
        torch.export.save(torch.export.export(lower_guards(traced, "export"), (x, MODE)), file)
        module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert module(x, MODE).tolist() == [1, 1]
    with pytest.raises((AssertionError, RuntimeError, torch.jit.Error)) as caught:
        module(x / 0, MODE)
    assert TEXT in str(caught.value).replace("\\x00", "\x00")
    with pytest.raises((AssertionError, RuntimeError, torch.jit.Error)):
        module(x, MODE[:-1])
