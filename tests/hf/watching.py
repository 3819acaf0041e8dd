"""Ways to look inside a model that do not change its path, as a hook of the user's would."""

import contextlib

from rlhf_ext.hf._model import _ThreadsHook


class trusted(_ThreadsHook):
    """A hook that passes for one that a library of layers has added."""

    __module__ = _ThreadsHook.__module__

    def __call__(self, module, *args):
        return self._hook(module, *args)


@contextlib.contextmanager
def watching(model):
    """Gives a list that gets the shape of the ids in each of the model's passes."""
    shapes = []
    hook = trusted(lambda _, args: shapes.append(args[0].shape))
    with model.get_input_embeddings().register_forward_pre_hook(hook):
        yield shapes
