import io

import pytest
import torch

import fx_passes
import tensorlike as tl
from fx_passes import lower_guards
from tests.fx_passes.lowering.forms import (
    REJECTED,
    quiet_torchscript,
    reloaded,
    saved_script,
    through_folder,
)

pytestmark = quiet_torchscript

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
        module = reloaded(traced)
    elif form == "folder":
        module = through_folder(lower_guards(traced), tmp_path)
    elif form == "script":
        module = saved_script(traced)
    else:
        file = io.BytesIO()
        torch.export.save(torch.export.export(lower_guards(traced, "export"), (x, MODE)), file)
        module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert module(x, MODE).tolist() == [1, 1]
    with pytest.raises(REJECTED) as caught:
        module(x / 0, MODE)
    assert TEXT in str(caught.value).replace("\\x00", "\x00")
    with pytest.raises(REJECTED):
        module(x, MODE[:-1])
