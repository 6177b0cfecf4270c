"""Runs a check before those methods of other libraries that would mishandle MXFP4 layers.

`save_pretrained` and PEFT's injection offer no hook to a layer deep inside the model, and a layer
cannot reach the model that holds it. So the methods are wrapped on their classes, once the process
has made its first MXFP4 layer. A model that has none passes straight through.
"""

import functools
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from mxfp4._integrations.quantized_models import forget, has_layers

_REFUSE_TO_SAVE = "quantized_models:refuse_to_save"
# By the module that defines them: a class, its method, and the check, which takes its arguments.
_GUARDS = {
    "transformers.modeling_utils": [
        ("PreTrainedModel", "save_pretrained", "transformers.saving:before_saving")
    ],
    "diffusers.models.modeling_utils": [("ModelMixin", "save_pretrained", _REFUSE_TO_SAVE)],
    "huggingface_hub.hub_mixin": [("PyTorchModelHubMixin", "save_pretrained", _REFUSE_TO_SAVE)],
    "peft.tuners.tuners_utils": [
        ("BaseTuner", "inject_adapter", "peft_checks:check_targets"),
        ("BaseTuner", "merge_adapter", "peft_checks:check_merge"),
        ("BaseTuner", "merge_and_unload", "peft_checks:check_merge"),
    ],
}


def _guarded(method: Any, check: str) -> Any:
    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_layers(self):
            pkgutil.resolve_name(f"mxfp4._integrations.{check}")(self, *args, **kwargs)
        else:
            forget(self)
        return method(self, *args, **kwargs)

    return guarded


def _guard(module: ModuleType) -> None:
    for class_name, method, check in _GUARDS.get(module.__name__, ()):
        owner = getattr(module, class_name)
        setattr(owner, method, _guarded(getattr(owner, method), check))


class _GuardOnImport:
    """For a library that is imported later, as transformers imports PEFT in `load_adapter`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _GUARDS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_guard(module: ModuleType) -> None:
            execute(module)
            _guard(module)

        loader.exec_module = execute_and_guard
        return spec


@functools.cache
def guard_libraries() -> None:
    sys.meta_path.insert(0, _GuardOnImport())
    for name in _GUARDS.keys() & sys.modules.keys():
        _guard(sys.modules[name])
