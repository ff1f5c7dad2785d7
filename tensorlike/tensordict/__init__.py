"""pandera's TensorDict API on top of `Schema`: `import tensorlike.tensordict as pa`.

It may import any other part of `tensorlike`, and never imports pandera.
"""

from tensorlike.tensordict import errors
from tensorlike.tensordict._checks import Check
from tensorlike.tensordict._io import from_json, from_yaml, load, save, to_json, to_yaml
from tensorlike.tensordict._model import Field, TensorDictModel, check, dataframe_check
from tensorlike.tensordict._schema import DataType, Tensor, TensorDictSchema, infer_schema
from tensorlike.tensordict.errors import SchemaError, SchemaErrors

__all__ = [
    "Check",
    "DataType",
    "Field",
    "SchemaError",
    "SchemaErrors",
    "Tensor",
    "TensorDictModel",
    "TensorDictSchema",
    "check",
    "dataframe_check",
    "errors",
    "from_json",
    "from_yaml",
    "infer_schema",
    "load",
    "save",
    "to_json",
    "to_yaml",
]
