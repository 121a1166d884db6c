"""Which of a module's parameters train, under `freeze` and `lora`. This needs PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from meshrun.errors import some
from meshrun.formats.text_task import TextTask
from meshrun.models import freezing, own
from meshrun.models.torch.built import Built
from meshrun.models.torch.preprocessing import Wrapper


@contextmanager
def calls(module: Any) -> Iterator[list[str]]:
    """The paths of the layers with parameters, as they are called."""
    called = list[str]()
    with ExitStack() as hooks:
        for path, each in module.named_modules():
            if path and each._parameters and not each._modules:
                hooks.enter_context(
                    each.register_forward_hook(lambda *_, path=path: called.append(path))
                )
        yield called


def freeze(
    built: Built, model: Mapping[str, Any], called: Sequence[str], task: TextTask | None
) -> tuple[set[str], list[str], list[str]]:
    """Returns the modules that stay in inference mode while the rest trains, the parameters that
    get an adapter, and warnings."""
    module, head, last = built.module, built.head, called[-1] if called else ""
    parameters = dict(module.named_parameters())
    settings = own.ours(model)
    ranks = {path: each.ndim for path, each in parameters.items() if each.requires_grad}

    def within(modules: Sequence[str]) -> list[str]:
        return [path for path in ranks if any(path.startswith(f"{each}.") for each in modules)]

    new, output, warnings = within(head), within([last]), []
    if not (task and task.is_language_model):
        new = new or (output if ":" not in model["name"] else [])
    elif settings.get("lora"):  # its output layer is not new, so the adapters alone train
        output = []
    elif settings.get("freeze") is True and last and not new:
        used = {id(each) for each in module.get_submodule(last).parameters()}
        if tied := [p for p in ranks if id(parameters[p]) in used and p not in output]:
            output += tied
            warnings.append(
                f"model.freeze: the output layer {last} trains, and with it {some(tied)}, to which "
                "it is tied. To adapt a language model at little cost, use `lora`."
            )
    frozen, adapted = freezing.choose(settings, ranks, new, output)
    for path in frozen:
        parameters[path].requires_grad_(False)
    if not (frozen or model.get("freeze")):
        return set(), adapted, warnings
    return (
        {
            path
            for path, each in module.named_modules()
            if (own_parameters := list(each.parameters()))
            and not any(parameter.requires_grad for parameter in own_parameters)
        },
        adapted,
        warnings,
    )


def start_training(wrapper: Wrapper, resting: set[str]) -> None:
    wrapper.train()
    for path in resting:
        wrapper.module.get_submodule(path).eval()
